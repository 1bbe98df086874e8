"""Time vLLM with and without gemmtune."""

from benchmarks.engines.command import main
from benchmarks.vllm.server import VLLM

if __name__ == "__main__":
    main(VLLM)

"""Time SGLang with and without gemmtune."""

from benchmarks.engines.command import main
from benchmarks.sglang.server import SGLANG

if __name__ == "__main__":
    main(SGLANG)

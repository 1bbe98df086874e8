"""Time a Llama block and an expert layer under each setting of `pdl`, with the same kernels.

Run as `python -m benchmarks.overlap`. A block has small kernels of PyTorch's between its GEMMs.
"""

import argparse
from dataclasses import replace

import torch

from benchmarks.kernels import timing
from benchmarks.revisions.cases import LLAMA_8B, QWEN_30B, Case, Section
from benchmarks.revisions.tuning import tuned_client
from benchmarks.revisions.workloads import ways
from gemmtune import Client
from gemmtune_kernels.runtime.devices import gpu_info

_SETTINGS = {"waiting": False, "default": None, "reading early": True}
_ROUNDS = 31


def times_us(client: Client, case: Case) -> dict[str, float]:
    contenders = ways(client, case, tuple(_SETTINGS.values()))
    waiting = contenders[0]
    expected = waiting.launch(waiting.copies[0]).float()
    graphs = (timing.capture(replace(each, expected=expected)) for each in contenders)
    return timing.race(dict(zip(_SETTINGS, graphs, strict=True)), _ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--m", nargs="+", type=int, default=(1, 16, 64, 256), help="tokens")
    options = parser.parse_args()
    if min(options.m) < 1:
        parser.error("--m must be positive")
    cases = [
        case
        for workload, model in (("block", LLAMA_8B), ("experts", QWEN_30B))
        for dtype in ("bf16", "fp8", "w4a16")
        for m in options.m
        for case in Section(workload, model, dtype, options.m).cases(m)
    ]
    print(f"{gpu_info().name}. Speed-ups are over pdl=False.\n")
    print("| workload | type | m | pdl=False, µs | the default | pdl=True |")
    print("|---|---|---:|---:|---:|---:|")
    with torch.cuda.stream(torch.cuda.Stream()), tuned_client(cases) as client:
        for case in cases:
            waiting_us, *others_us = times_us(client, case).values()
            speed_ups = (f"{waiting_us / time_us:.3f}" for time_us in others_us)
            cells = (case.workload, case.dtype, str(case.m), f"{waiting_us:.1f}", *speed_ups)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

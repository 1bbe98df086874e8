"""Host time of `client.linear` on a hit, beside `F.linear`'s.

Run as `python -m benchmarks.dispatch`. Calls are timed in bursts that fit the driver's queue, so
the GPU never holds them up. The contenders take turns, in a new order each round.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cupy
import torch
from torch.nn import functional

import gemmtune
from gemmtune_kernels.families import FAMILIES
from gemmtune_kernels.runtime.devices import gpu_info
from gemmtune_server.api.server import Settings, running
from gemmtune_server.jobs.gpus import local_gpus

M, N, K = 16, 4096, 4096
ROUNDS, BURST = 30, 200

Call = Callable[[], object]


def contenders(own: gemmtune.Client, library: gemmtune.Client) -> dict[str, tuple[Call, str]]:
    """Each call, with the name of its baseline."""
    x, w, bias, out = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for shape in ((M, K), (N, K), (N,), (M, N))
    )
    int4, fp8 = gemmtune.Int4Weight.quantise(w), gemmtune.Fp8Weight.quantise(w)
    plain, biased = "F.linear", "F.linear, bias"
    return {
        plain: (partial(functional.linear, x, w), plain),
        "own kernel": (partial(own.linear, x, w), plain),
        "own kernel, out=": (partial(own.linear, x, w, out=out), plain),
        "own kernel, CuPy": (partial(own.linear, cupy.from_dlpack(x), cupy.from_dlpack(w)), plain),
        "cuBLASLt": (partial(library.linear, x, w), plain),
        "W4A16": (partial(own.linear, x, int4), plain),
        "FP8, two launches": (partial(own.linear, x, fp8), plain),
        biased: (partial(functional.linear, x, w, bias), biased),
        "own kernel, bias": (partial(own.linear, x, w, bias), biased),
    }


def host_times_us(calls: dict[str, Call]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(ROUNDS):
        for name in order.sample(list(calls), len(calls)):
            call = calls[name]
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(BURST):
                call()
            samples[name].append((time.perf_counter() - start) / BURST * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


@torch.no_grad()
def report(own: gemmtune.Client, library: gemmtune.Client) -> None:
    cases = contenders(own, library)
    calls = {name: call for name, (call, _) in cases.items()}
    for call in calls.values():
        call()
    torch.cuda.synchronize()
    own.warmup(tune=True)
    library.warmup()

    before = own.stats().calls
    times_us = host_times_us(calls)
    print(f"{gpu_info().name}, PyTorch {torch.__version__}: {M}x{N}x{K} bf16\n")
    print("| call | host µs | over F.linear |\n|---|---:|---:|")
    for name, (_, baseline) in cases.items():
        print(f"| {name} | {times_us[name]:.1f} | {times_us[name] / times_us[baseline]:.2f} |")
    timed = {source for source, count in own.stats().calls.items() if count > before.get(source, 0)}
    if timed != {gemmtune.Source.MEASURED}:
        raise SystemExit(f"not every call was a hit: {', '.join(timed)}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(Path(folder, "gemmtune.db"), listen="127.0.0.1:0", tune_misses=False)
        with running(settings, local_gpus()[:1]) as server:
            connect = partial(gemmtune.Client, server.address, cache_dir=False)
            with (
                connect(families=[family.family for family in FAMILIES]) as own,
                connect(families=["cublaslt"]) as library,
            ):
                report(own, library)


if __name__ == "__main__":
    main()

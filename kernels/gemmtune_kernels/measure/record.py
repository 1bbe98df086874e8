"""Record this machine's GPU for replay: `python -m gemmtune_kernels.measure.record FILE`."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from gemmtune_kernels.context import Context
from gemmtune_kernels.errors import GemmtuneError
from gemmtune_kernels.families.cublaslt import DEFAULT_SPEC
from gemmtune_kernels.measure.criteria import IterationCount
from gemmtune_kernels.measure.gpu import Gpu, Rejected, unwatched
from gemmtune_kernels.measure.ranking import fastest_first, is_library
from gemmtune_kernels.measure.recording import Recording
from gemmtune_kernels.measure.shortlist import REACH, shortlist
from gemmtune_kernels.problem import Problem
from gemmtune_kernels.spec import LaunchSpec
from gemmtune_kernels.tuning import Effort, Timing

_LLAMA_8B = ("6144x4096", "4096x4096", "28672x4096", "4096x14336")
_LLAMA_70B_TP8 = ("1280x8192", "8192x1024", "7168x8192", "8192x3584")


def record(gpu: Gpu, problems: Sequence[Problem], rounds: int) -> Iterator[Recording]:
    """Race all that an exhaustive search would try. Yields the recording after each problem."""
    fields = {problem: _own_specs(gpu, problem) for problem in problems}
    for problem, specs in fields.items():
        gpu.compile_ahead(problem, specs)
    recording = Recording(gpu.name, gpu.device_class, gpu.environment, {})
    for problem, specs in fields.items():
        started = time.perf_counter()
        with gpu.track(problem, unwatched) as track:
            right = []
            for spec in (*track.library_specs(), *specs):
                try:
                    track.check(spec)
                    right.append(spec)
                except Rejected as rejection:
                    print(f"{problem}: {spec} is left out: {rejection}", file=sys.stderr)
            timings = track.race(right, IterationCount(rounds)) if right else {}
            disturbance = track.conditions().disturbance
        if timings:
            recording.races[problem] = timings
            summary = _summary(timings)
            print(f"{problem}: {summary}; {time.perf_counter() - started:.1f} s {disturbance}")
            yield recording


def _own_specs(gpu: Gpu, problem: Problem) -> list[LaunchSpec]:
    estimates_us = dict(Context(gpu.device_class, problem).candidates())
    return shortlist(estimates_us, REACH[Effort.EXHAUSTIVE])


def _summary(timings: dict[LaunchSpec, Timing]) -> str:
    ranked = fastest_first(timings)
    notable = [spec for spec in ranked if spec == DEFAULT_SPEC]
    notable += [spec for spec in ranked if not is_library(spec)][:1]
    times = (f"{spec} {timings[spec].median_us:.1f} µs" for spec in notable)
    return ", ".join((f"{len(timings)} candidates", *times))


def _layer(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="ends in .json.gz")
    layers = [_layer(text) for text in (*_LLAMA_8B, *_LLAMA_70B_TP8)]
    parser.add_argument("--layers", nargs="+", type=_layer, default=layers, metavar="NxK")
    parser.add_argument("--m", nargs="+", type=int, default=[1, 16, 64, 256, 1024, 4096])
    parser.add_argument("--dtype", nargs="+", default=["bf16"])
    parser.add_argument("--rounds", type=lambda text: IterationCount(int(text)).count, default=3)
    options = parser.parse_args()

    from gemmtune_kernels.measure.cuda_gpu import CudaGpu  # Imports CuPy.

    try:
        problems = [
            Problem(m, n, k, dtype)
            for dtype in options.dtype
            for n, k in options.layers
            for m in options.m
        ]
        for recording in record(CudaGpu(), problems, options.rounds):
            recording.save(options.file)  # A run that is cut short keeps what it has.
    except (GemmtuneError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

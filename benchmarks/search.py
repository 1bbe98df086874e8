"""How well and how fast the search tunes: `python -m benchmarks.search [SECTION ...]`.

picks      the default effort's winner against the exhaustive one's and cuBLAS, timed afresh,
           and how long tuning takes once its kernels are compiled
cold       the 8B set at 20 values of m, in a new process whose compile caches are empty
estimates  untuned answers against cuBLAS, on layers that the cost model was not fitted to
memory     GPU and host memory while one process tunes many problems
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.kernels.suite import ALL_M, DENSE, LLAMA_8B, Layer
from gemmtune_kernels import backends
from gemmtune_kernels.planning.context import Context
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.tuning import Effort, TuneRequest
from gemmtune_kernels.runtime.devices import free_bytes
from gemmtune_kernels.search.gpu import Gpu, ignore_launch
from gemmtune_kernels.search.record import Recorder
from gemmtune_kernels.search.replay import ReplayGpu
from gemmtune_kernels.search.search import LOOK_AHEAD, anticipate, tune
from gemmtune_kernels.timing.criteria import IterationCount
from gemmtune_kernels.values.errors import GemmtuneError
from gemmtune_kernels.values.spec import LaunchSpec

Figures = dict[str, Any]

UNFITTED = (
    Layer(4608, 3584),
    Layer(3584, 18944),
    Layer(5120, 5120),
    Layer(2112, 7168),
    Layer(2880, 4096),
    Layer(16384, 2048),
)
TWENTY_M = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384]
TWENTY_M += [512, 768, 1024, 1536, 2048, 4096]
FRESH_ROUNDS = 15


def picks(gpu: Gpu, options: argparse.Namespace) -> Figures:
    dense = grid(DENSE[: options.layers], options.m)
    problems = list(gpu.recording.races) if isinstance(gpu, ReplayGpu) else dense
    anticipate(gpu, (TuneRequest(problem=p, effort=Effort.EXHAUSTIVE) for p in problems))
    recorder = Recorder(gpu)
    rows = []
    for problem in problems:
        # The exhaustive search goes first, and so leaves the compile cache warm.
        exhaustive = recorder.tune(problem)
        if options.record:
            recorder.recording.save(options.record)
        started = time.perf_counter()
        default = tune(gpu, TuneRequest(problem=problem))
        tuning_s = time.perf_counter() - started
        baseline = backends.baseline(problem, gpu.device_class)
        times_us = time_afresh(gpu, problem, [default.spec, exhaustive.spec, baseline])
        rows.append(
            report(
                problem=str(problem),
                time_us=times_us[default.spec],
                behind_exhaustive=times_us[default.spec] / times_us[exhaustive.spec] - 1,
                over_cublas=times_us[baseline] / times_us[default.spec],
                tuning_s=tuning_s,
                exhaustive_s=exhaustive.elapsed_s,
                spec=str(default.spec),
                exhaustive_spec=str(exhaustive.spec),
                disturbance=default.conditions.disturbance,
            )
        )
    summary = report(
        mean_behind_exhaustive=statistics.fmean(row["behind_exhaustive"] for row in rows),
        worst_behind_exhaustive=max(row["behind_exhaustive"] for row in rows),
        **against_cublas(rows),
        median_tuning_s=statistics.median(row["tuning_s"] for row in rows),
    )
    return summary | {"rows": rows}


def cold(gpu: Gpu, options: argparse.Namespace) -> Figures:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
        return report(**process.submit(tune_from_cold, folder).result())


def tune_from_cold(cache_folder: str) -> Figures:
    """Timed from before CuPy is imported, and looking a few problems ahead as a worker does."""
    os.environ.update(GEMMTUNE_CACHE_DIR=cache_folder, CUPY_CACHE_DIR=f"{cache_folder}/cupy")
    started = time.perf_counter()
    gpu = open_gpu(None)
    requests = [TuneRequest(problem=problem) for problem in grid(LLAMA_8B, TWENTY_M)]
    anticipate(gpu, requests[:LOOK_AHEAD])
    for foreseen, request in enumerate(requests, LOOK_AHEAD):
        anticipate(gpu, requests[foreseen : foreseen + 1])
        tune(gpu, request)
    return {"problems": len(requests), "total_s": time.perf_counter() - started}


def estimates(gpu: Gpu, options: argparse.Namespace) -> Figures:
    problems = grid(UNFITTED[: options.layers], options.m)
    guesses = {problem: Context(gpu.device_class, problem).estimate() for problem in problems}
    for problem, spec in guesses.items():
        gpu.compile_ahead(problem, [spec])
    rows = []
    for problem, spec in guesses.items():
        ratio, baseline = 1.0, backends.baseline(problem, gpu.device_class)
        if spec != baseline:
            times_us = time_afresh(gpu, problem, [spec, baseline])
            ratio = times_us[baseline] / times_us[spec]
        rows.append(report(problem=str(problem), over_cublas=ratio, spec=str(spec)))
    return report(**against_cublas(rows)) | {"rows": rows}


def memory(gpu: Gpu, options: argparse.Namespace) -> Figures:
    """Every problem is new, and tuned with no budget: each step runs, on two candidates.

    Readings follow one fixed problem, so that the weights held are alike. The card's free memory
    also counts other processes; CuPy's pool is this one's alone.
    """
    import cupy

    per_step = max(options.problems // 10, 1)
    rows = []
    for step in range(10):
        indices = range(step * per_step, (step + 1) * per_step)
        problems = [Problem(1 + index % 16, 4096 + 16 * (index // 16), 2048) for index in indices]
        for problem in (*problems, Problem(16, 2048, 4096)):
            tune(gpu, TuneRequest(problem=problem, effort=Effort.QUICK, budget_s=0))
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        rows.append(
            report(
                problems=indices.stop,
                pool_mib=cupy.get_default_memory_pool().total_bytes() / 2**20,
                card_free_mib=free_bytes() / 2**20,
                host_mib=resident_pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
            )
        )
    summary = report(
        pool_growth_mib=rows[-1]["pool_mib"] - rows[0]["pool_mib"],
        card_growth_mib=rows[0]["card_free_mib"] - rows[-1]["card_free_mib"],
        host_growth_mib=rows[-1]["host_mib"] - rows[0]["host_mib"],
    )
    return summary | {"rows": rows}


def time_afresh(gpu: Gpu, problem: Problem, specs: Iterable[LaunchSpec]) -> dict[LaunchSpec, float]:
    distinct = list(dict.fromkeys(specs))
    with gpu.testbed(problem, ignore_launch) as testbed:
        for spec in distinct:
            testbed.check(spec)
        timings = testbed.race(distinct, IterationCount(FRESH_ROUNDS))
    return {spec: timing.median_us for spec, timing in timings.items()}


def against_cublas(rows: Sequence[Figures]) -> Figures:
    ratios = [row["over_cublas"] for row in rows]
    return {"over_cublas": statistics.geometric_mean(ratios), "worst_over_cublas": min(ratios)}


def grid(layers: Sequence[Layer], m_values: Sequence[int]) -> list[Problem]:
    return [layer.problem(m) for layer in layers for m in m_values]


def report(**figures: Any) -> Figures:
    shown = (
        f"{name}={value:.3f}" if isinstance(value, float) else f"{name}={value}"
        for name, value in figures.items()
        if value != ""
    )
    print("  ".join(shown), flush=True)
    return figures


def open_gpu(replay: str | None) -> Gpu:
    if replay:
        return ReplayGpu(replay)
    from gemmtune_kernels.search.cuda_gpu import CudaGpu

    return CudaGpu()


SECTIONS: dict[str, Callable[[Gpu, argparse.Namespace], Figures]] = {
    section.__name__: section for section in (picks, cold, estimates, memory)
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="all by default")
    parser.add_argument("--m", nargs="+", type=int, default=ALL_M, help="for picks and estimates")
    parser.add_argument("--layers", type=int, help="only the first few, for picks and estimates")
    parser.add_argument("--problems", type=int, default=1000, help="for memory")
    parser.add_argument("--replay", metavar="RECORDING", help="run picks alone, on a recording")
    parser.add_argument("--record", type=Path, metavar="FILE", help="keep picks' races for replay")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    possible = ["picks"] if options.replay else list(SECTIONS)
    if not set(options.sections) <= set(possible):
        parser.error(f"choose among {', '.join(possible)}")

    gpu = open_gpu(options.replay)
    results = report(card=gpu.name, environment=gpu.environment.name)
    for name in options.sections or possible:
        print(f"\n{name}")
        results[name] = SECTIONS[name](gpu, options)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    try:
        main()
    except GemmtuneError as error:
        raise SystemExit(str(error)) from None

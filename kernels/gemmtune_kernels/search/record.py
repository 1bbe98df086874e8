"""Record this machine's GPU for replay: `python -m gemmtune_kernels.search.record FILE`."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.tuning import (
    Conditions,
    Effort,
    Outcome,
    Timing,
    TuneRequest,
    TuneResult,
)
from gemmtune_kernels.search.gpu import Gpu, LaunchListener, Testbed
from gemmtune_kernels.search.recording import Recording
from gemmtune_kernels.search.replay import SUFFIX
from gemmtune_kernels.search.search import anticipate, tune
from gemmtune_kernels.timing.criteria import StoppingCriterion
from gemmtune_kernels.timing.timer import load_cupy
from gemmtune_kernels.values.errors import GemmtuneError, InvalidProblem, UnknownDevice
from gemmtune_kernels.values.spec import LaunchSpec

_LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
_RIGHT = (Outcome.OUTRUN, Outcome.FINALIST)


class Recorder:
    """Tunes, and keeps each first heat. At `exhaustive` effort, every candidate is in that race."""

    def __init__(self, gpu: Gpu, effort: Effort = Effort.EXHAUSTIVE) -> None:
        self.recording = Recording(gpu.name, gpu.device_class, gpu.environment, {})
        self._gpu, self._effort = _RaceLog(gpu), effort

    def add_to(self, earlier: Recording) -> None:
        if earlier.device_class != self.recording.device_class:
            raise UnknownDevice(f"the file is a recording of another card, {earlier.card}")
        self.recording.races.update(earlier.races)

    def tune(self, problem: Problem) -> TuneResult:
        result = tune(self._gpu, TuneRequest(problem=problem, effort=self._effort))
        right = {candidate.spec for candidate in result.candidates if candidate.outcome in _RIGHT}
        first_heat = self._gpu.races[0]
        self.recording.races[problem] = {s: t for s, t in first_heat.items() if s in right}
        return result


class _RaceLog:
    """A GPU, and its own testbed, that remembers the races of the last problem."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.device_class, self.environment = gpu.device_class, gpu.environment
        self.name, self.uuid = gpu.name, gpu.uuid
        self.races: list[dict[LaunchSpec, Timing]] = []

    def self_test(self) -> None:
        self._gpu.self_test()

    def compile_ahead(self, problem: Problem, specs: Sequence[LaunchSpec]) -> None:
        self._gpu.compile_ahead(problem, specs)

    @contextmanager
    def testbed(self, problem: Problem, on_launch: LaunchListener) -> Iterator[Testbed]:
        self.races = []
        with self._gpu.testbed(problem, on_launch) as self._testbed:
            yield self

    def suggestions(self) -> Sequence[LaunchSpec]:
        return self._testbed.suggestions()

    def check(self, spec: LaunchSpec, m: int | None = None) -> float | None:
        return self._testbed.check(spec, m)

    def race(
        self, specs: Sequence[LaunchSpec], criterion: StoppingCriterion
    ) -> dict[LaunchSpec, Timing]:
        self.races.append(self._testbed.race(specs, criterion))
        return self.races[-1]

    def rest(self) -> bool:
        return self._testbed.rest()

    def conditions(self) -> Conditions:
        return self._testbed.conditions()


def layer_shape(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


def listed_problems(path: Path) -> list[Problem]:
    try:
        rows = json.loads(path.read_bytes())
        return [Problem(**{name: row[name] for name in row.keys() - {"layers"}}) for row in rows]
    except (ValueError, TypeError, AttributeError) as error:
        message = f"{path} is not what `gemmtune shapes --json` prints: {error}"
        raise InvalidProblem(message) from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help=f"ends in {SUFFIX}")
    parser.add_argument("--layers", nargs="+", type=layer_shape, default=_LLAMA_8B, metavar="NxK")
    parser.add_argument("--m", nargs="+", type=int, default=[1, 16, 64, 256, 1024, 4096])
    parser.add_argument("--dtype", nargs="+", default=["bf16"])
    parser.add_argument(
        "--problems", type=Path, metavar="FILE", help="these instead, from `gemmtune shapes --json`"
    )
    parser.add_argument("--effort", type=Effort, choices=list(Effort), default=Effort.EXHAUSTIVE)
    parser.add_argument("--add", action="store_true", help="record only what the file lacks")
    options = parser.parse_args()
    if not options.file.name.endswith(SUFFIX):
        parser.error(f"the file's name must end in {SUFFIX}")

    try:
        load_cupy()  # Says so plainly if it is missing.
        from gemmtune_kernels.search.cuda_gpu import CudaGpu

        problems = [
            Problem(m, n, k, dtype)
            for dtype in options.dtype
            for n, k in options.layers
            for m in options.m
        ]
        if options.problems:
            problems = listed_problems(options.problems)
        gpu = CudaGpu()
        recorder = Recorder(gpu, options.effort)
        if options.add:
            recorder.add_to(Recording.load(options.file))
        problems = [problem for problem in problems if problem not in recorder.recording.races]
        anticipate(gpu, (TuneRequest(problem=p, effort=options.effort) for p in problems))
        for problem in problems:
            result = recorder.tune(problem)
            recorder.recording.save(options.file)  # A run that is cut short keeps what it has.
            time_us, disturbance = result.timing.median_us, result.conditions.disturbance
            print(f"{problem}: {result.spec}, {time_us:.1f} µs", disturbance, flush=True)
    except (GemmtuneError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

"""A recording behind the `Gpu` interface. It launches nothing, and invents nothing."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path

from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.tuning import Conditions, Outcome, Timing
from gemmtune_kernels.search.gpu import LaunchListener, Rejected, Testbed
from gemmtune_kernels.search.ranking import is_own
from gemmtune_kernels.search.recording import Recording
from gemmtune_kernels.timing.criteria import StoppingCriterion
from gemmtune_kernels.values.errors import NotRecorded, UnknownDevice
from gemmtune_kernels.values.spec import LaunchSpec

RECORDINGS = Path(__file__).with_name("recordings")
SUFFIX = ".json.gz"


class ReplayGpu:
    """`name` is that of a packaged recording, or the path of any other."""

    def __init__(self, name: str) -> None:
        self.recording = Recording.load(_find(name))
        self.device_class = replace(self.recording.device_class, replay=True)
        self.name = f"replay of {self.recording.card}"
        self.uuid = self.device_class.name
        self.environment = self.recording.environment

    def self_test(self) -> None:
        """A recording that loads cannot break."""

    def compile_ahead(self, problem: Problem, specs: Sequence[LaunchSpec]) -> None:
        """Nothing is launched, so nothing is compiled."""

    def testbed(
        self, problem: Problem, on_launch: LaunchListener
    ) -> AbstractContextManager[Testbed]:
        if problem not in self.recording.races:
            if other := next((n for n in packaged_recordings() if problem in _problems_of(n)), ""):
                raise NotRecorded(f"{problem} is not recorded here, but `--replay {other}` has it")
            raise NotRecorded(f"{problem} is not recorded; the replay has {self._contents()}")
        return nullcontext(_ReplayTestbed(self.recording.races[problem]))

    def _contents(self) -> str:
        """Such as `bf16 (n, k) = (6144, 4096), (4096, 4096) at m = 1, 16`."""
        sizes = defaultdict(list)
        for problem in self.recording.races:
            sizes[str(problem).partition(" ")[2], problem.n, problem.k].append(str(problem.m))
        layers = defaultdict(list)
        for (kind, n, k), m_values in sizes.items():
            layers[kind, ", ".join(m_values)].append(f"({n}, {k})")
        return "; ".join(
            f"{kind} (n, k) = {', '.join(shapes)} at m = {m_values}"
            for (kind, m_values), shapes in layers.items()
        )


class _ReplayTestbed:
    def __init__(self, timings: dict[LaunchSpec, Timing]) -> None:
        self._timings = timings

    def suggestions(self) -> Sequence[LaunchSpec]:
        return sorted(spec for spec in self._timings if not is_own(spec))

    def check(self, spec: LaunchSpec, m: int | None = None) -> None:
        if spec not in self._timings:
            raise Rejected(Outcome.PRUNED, "not recorded")

    def race(
        self, specs: Sequence[LaunchSpec], criterion: StoppingCriterion
    ) -> dict[LaunchSpec, Timing]:
        return {spec: self._timings[spec] for spec in specs}

    def rest(self) -> bool:
        return False

    def conditions(self) -> Conditions:
        return Conditions()


def packaged_recordings() -> list[str]:
    """Their names, sorted. The first is the one to use where nobody has chosen."""
    return sorted(path.name.removesuffix(SUFFIX) for path in RECORDINGS.glob(f"*{SUFFIX}"))


@cache
def _problems_of(name: str) -> frozenset[Problem]:
    return frozenset(Recording.load(_find(name)).races)


def _find(name: str) -> Path:
    if name.lower() in packaged_recordings():
        return RECORDINGS / f"{name.lower()}{SUFFIX}"
    if name.endswith(SUFFIX):
        return Path(name)
    known = ", ".join(packaged_recordings())
    raise UnknownDevice(f"there is no recording {name[:40]!r}: use {known} or a {SUFFIX} file")

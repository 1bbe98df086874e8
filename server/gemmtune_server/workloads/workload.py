"""What an importer is told, and what it finds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum

from gemmtune_kernels.problem.buckets import bucket_m
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.errors import GemmtuneError, InvalidProblem

MAX_PROBLEMS = 250_000
"""As many as one job takes. It is also the limit on the rows of a file."""


class WorkloadError(GemmtuneError, ValueError):
    """A whole workload cannot be read."""


class Integration(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
    TORCH = "torch"


@dataclass(frozen=True, kw_only=True)
class Options:
    dtype: str | None = None
    """Of rows that name none, and of a model in place of its own."""
    m: tuple[int, ...] = ()
    """Token counts for a model, in place of the ladder up to `max_tokens`."""
    max_tokens: int | None = None
    """By default, the most that the integration gives a layer."""
    group_size: int | None = None
    """Of 4-bit weights that name none."""
    integration: Integration | None = None
    """Without one, a program of the user's own calls the library."""
    device: DeviceClass | None = None
    """Without one, the card is taken to have FP8 units."""
    tensor_parallel: int = 1
    expert_parallel: int = 1
    fuse_projections: bool = True
    fuse_activations: bool = True

    def token_counts(self, limit: int) -> list[int]:
        """The counts asked for, or else the top of every bucket of m."""
        if self.m:
            return list(self.m)
        ladder = [1]
        while ladder[-1] < limit:
            ladder.append(min(bucket_m(ladder[-1] + 1), limit))
        return ladder


@dataclass(frozen=True)
class ModelLayer:
    """The layers of a model that share a name and a key, as one GPU runs them."""

    name: str
    count: int
    """How many times one step runs it."""
    one_token: Problem
    """For experts, its m is the number that each token chooses."""
    expert_ranks: int = 1
    """The GPUs that launch the same rows, and each multiply only those of their own experts."""

    def problem(self, tokens: int) -> Problem:
        return self.one_token.with_m(tokens * self.one_token.m)


@dataclass(frozen=True)
class Model:
    name: str
    """Its Hub id, or the name of its folder."""
    layers: tuple[ModelLayer, ...]
    """One step, without those `left_out`. Layers that differ may share a name."""
    left_out: tuple[str, ...] = ()
    """The layers that were skipped, or that the integration keeps."""


@dataclass
class Workload:
    """Distinct problems in the order they were met, and all that did not become one."""

    layers: dict[Problem, dict[str, None]] = field(default_factory=dict)
    """Each problem, with the ordered set of names that its sources gave it."""
    models: list[Model] = field(default_factory=list)
    skipped: dict[str, None] = field(default_factory=dict)
    """An ordered set of lines, each with a place and a reason."""
    notes: dict[str, None] = field(default_factory=dict)
    """An ordered set of lines, each with something that had to be assumed."""

    @property
    def problems(self) -> list[Problem]:
        return list(self.layers)

    def add(self, problem: Problem, layer: str = "") -> None:
        names = self.layers.setdefault(problem, {})
        if len(self.layers) > MAX_PROBLEMS:
            raise WorkloadError(f"more than the limit of {MAX_PROBLEMS:,} problems")
        if layer:
            names[layer] = None

    def skip(self, place: str, reason: object) -> None:
        self.skipped[f"{place}: {reason}"] = None

    def note(self, place: str, assumption: str) -> None:
        self.notes[f"{place}: {assumption}"] = None

    @contextmanager
    def attempt(self, place: str) -> Iterator[None]:
        """One bad row or layer is reported, and the rest goes on."""
        try:
            yield
        except InvalidProblem as error:
            self.skip(place, error)


def require_few_rows(count: int) -> None:
    """Before any is read, so that the refusal is quick."""
    if count > MAX_PROBLEMS:
        raise WorkloadError(
            f"{count:,} rows are more than the limit of {MAX_PROBLEMS:,}, which is what one job "
            "takes: remove the repeats, or split the file"
        )

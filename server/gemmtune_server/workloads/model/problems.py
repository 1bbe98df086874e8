"""Turn each distinct projection of a model into a problem for each rank and each m."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gemmtune_kernels.formats.scaled import K_MULTIPLE, ScaledFormat
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import (
    FP8_BLOCK,
    GATE_INTERLEAVE,
    GATED_ACTIVATIONS,
    MAX_ALIGNMENT_BYTES,
    Activation,
    Striding,
)
from gemmtune_kernels.values.rounding import round_up
from gemmtune_server.workloads.model.callers import Caller, Left, has_kernel
from gemmtune_server.workloads.model.projection import Projection, Role
from gemmtune_server.workloads.model.quantisation import (
    ModelTypes,
    Storage,
    has_blocks,
    in_activation_order,
    with_16_bit_tokens,
)
from gemmtune_server.workloads.model.sharding import Shard, shards
from gemmtune_server.workloads.workload import ModelLayer, Workload


class _Stored(NamedTuple):
    projection: Projection
    storages: tuple[Storage, ...]
    """Of each of its modules."""


class _Launch(NamedTuple):
    projection: Projection
    by_rank: list[Problem]
    """At one token, and without repeats."""


def list_problems(
    projections: Sequence[Projection],
    types: ModelTypes,
    caller: Caller,
    place: str,
    workload: Workload,
) -> tuple[tuple[ModelLayer, ...], tuple[str, ...]]:
    """The layers of a step, and the names of those that are left out of it."""
    lister = _Lister(types, caller, place, workload)
    counts = Counter[tuple[str, Problem]]()
    for unit, count in Counter(map(lister.stored, _units(projections))).items():
        try:
            launches = [launch for stored in unit for launch in lister.launches(stored)]
        except Left as reason:
            names = [stored.projection.name for stored in unit]
            workload.note(place, f"{caller.name} keeps {' and '.join(names)}, since {reason}")
            lister.left_out.extend(names)
            continue
        for projection, by_rank in launches:
            slowest = max(by_rank, key=lambda problem: problem.n * problem.k)
            counts[projection.name, slowest] += count
            for problem in by_rank:
                lister.add_ladder(projection, problem)
    # GPUs beyond those of --tp bring tokens of their own, and so as many rows as they take.
    ranks = min(caller.options.tensor_parallel, caller.options.expert_parallel)
    layers = (
        ModelLayer(name, count, problem, ranks if problem.groups else 1)
        for (name, problem), count in counts.items()
    )
    return tuple(layers), tuple(dict.fromkeys(lister.left_out))


def _units(projections: Iterable[Projection]) -> Iterator[list[Projection]]:
    """What an integration takes or leaves as a whole: one projection, or a layer's experts."""
    for (_, are_experts), run in itertools.groupby(
        projections, lambda each: (each.layer, bool(each.experts))
    ):
        members = list(run)
        yield from [members] if are_experts else ([each] for each in members)


@dataclass(frozen=True)
class _Lister:
    types: ModelTypes
    caller: Caller
    place: str
    workload: Workload
    left_out: list[str] = field(default_factory=list)

    def stored(self, unit: list[Projection]) -> tuple[_Stored, ...]:
        return tuple(
            _Stored(each, tuple(self.types.storage_of(each, module) for module in each.modules))
            for projection in unit
            for each in self.caller.arranged(projection)
        )

    def launches(self, stored: _Stored) -> Iterator[_Launch]:
        projection, storages = stored
        try:
            storage = storages[0]
            self.caller.check(projection, storage, self.types.quantisation.method)
            ranks = shards(projection, self.caller.options)
            held = [self.caller.held(projection, each, storage) for each in ranks]
            if len(storages) > 1 and not self._can_fuse(stored, held):
                for alone, own in zip(projection.apart(), storages, strict=True):
                    yield from self.launches(_Stored(alone, (own,)))
                return
            problems = (self._problem(projection, storage, shard) for shard in held)
            yield _Launch(projection, list(dict.fromkeys(problems)))
        except InvalidProblem as error:
            self.workload.skip(f"{self.place}, {projection.name}", error)
            self.left_out.append(projection.name)

    def add_ladder(self, projection: Projection, one_token: Problem) -> None:
        most_tokens = self.caller.options.max_tokens or self.caller.most_tokens
        if projection.role is Role.HEAD:
            most_tokens = min(most_tokens, self.caller.most_sequences)
        for name, form in self.caller.forms(projection, one_token).items():
            for tokens in self.caller.options.token_counts(most_tokens):
                with self.workload.attempt(f"{self.place}, {name}"):
                    self.workload.add(form.with_m(tokens * form.m), name)

    def _can_fuse(self, stored: _Stored, held: list[Shard]) -> bool:
        """One weight has one format, and a block of scales cannot span two modules."""
        if len(set(stored.storages)) > 1:
            return False
        if not has_blocks(stored.storages[0]):
            return True
        return all(
            _is_gated(stored.projection, shard)
            or all(cut.size % FP8_BLOCK == 0 for cut in shard.rows[:-1])
            for shard in held
        )

    def _problem(self, projection: Projection, storage: Storage, shard: Shard) -> Problem:
        problem = self._of_library(projection, storage, shard)
        if storage and problem.a_dtype not in HALF_ELEMENTS and not self._quantises(problem):
            problem = self._of_library(projection, with_16_bit_tokens(storage), shard)
        if problem.a_dtype is Element.FP32:  # Only cuBLASLt takes it, with no gate or exact GELU.
            if projection.experts:
                raise InvalidProblem("no kernel runs experts in 32 bits: pass --dtype bf16 or fp16")
            plain = replace(projection, activation=Activation.NONE)
            problem = self._of_library(plain, storage, shard)
        return self.caller.launched(problem, projection, shard)

    def _quantises(self, problem: Problem) -> bool:
        """As a layer decides whether its tokens become 8-bit."""
        device = self.caller.options.device
        fits = problem.k % K_MULTIPLE == 0
        if not fits or device is None:
            return fits
        has_units = device.has_fp8 or problem.a_dtype is not Element.E4M3
        return has_units and has_kernel(device, problem)

    def _of_library(self, projection: Projection, storage: Storage, shard: Shard) -> Problem:
        activation, gated = projection.activation, _is_gated(projection, shard)
        if activation in GATED_ACTIVATIONS and not gated:
            activation = Activation.NONE
        # The launch that puts the tokens' values in order gathers their rows too.
        gathers = projection.gathers_tokens and not in_activation_order(storage)
        problem = Problem(
            projection.rows_per_token,
            sum(cut.size for cut in shard.rows),
            shard.columns.size,
            batch=shard.batch,
            groups=shard.experts,
            a_striding=Striding.INDEXED if gathers else None,
            bias=projection.bias,
            activation=activation,
            **self.types.problem_fields(projection, storage, shard.columns, gated),
        )
        return _padded(problem) if isinstance(problem.format, ScaledFormat) else problem


def _padded(problem: Problem) -> Problem:
    """An 8-bit weight's rows are padded. 8-bit tokens are padded too, and only they change k."""
    problem = replace(problem, b_alignment=MAX_ALIGNMENT_BYTES)
    if problem.a_dtype in HALF_ELEMENTS:
        return problem
    return replace(problem, k=round_up(problem.k, K_MULTIPLE), a_alignment=MAX_ALIGNMENT_BYTES)


def _is_gated(projection: Projection, shard: Shard) -> bool:
    n = sum(cut.size for cut in shard.rows)
    return projection.activation in GATED_ACTIVATIONS and n % (2 * GATE_INTERLEAVE) == 0

"""Which of our own kernels serves each problem of a bundle, and for which m."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from gemmtune_kernels.backends import OWN_FAMILY_NAMES
from gemmtune_kernels.planning.context import Context, Limits
from gemmtune_kernels.problem.buckets import bucket_m
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.errors import InfeasibleSpec
from gemmtune_kernels.values.plan import LaunchPlan
from gemmtune_kernels.values.spec import LaunchSpec

_OWN_KERNELS = Limits(families=OWN_FAMILY_NAMES)


class RankedSpec(NamedTuple):
    spec: LaunchSpec
    time_us: float | None = None
    """None for a pin or an estimate."""


class Choice(NamedTuple):
    problem: Problem
    ranked: Sequence[RankedSpec]
    """The best spec, and then its runners-up."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    problem: Problem
    m_range: range
    spec: LaunchSpec
    """With the workspace of the range's largest m."""
    plan: LaunchPlan
    time_us: float | None
    replaced: LaunchSpec | None
    """The best spec, where that is a library's."""
    replaced_time_us: float | None

    @property
    def cost_ratio(self) -> float | None:
        """Our time over that of the library's winner, where both were measured."""
        if self.time_us and self.replaced_time_us:
            return self.time_us / self.replaced_time_us
        return None


def choose_entries(device: DeviceClass, choices: Iterable[Choice]) -> list[Entry]:
    """By key and then by m. Empty problems need no kernel, and get no entry."""
    distinct = {choice.problem: choice for choice in choices if not choice.problem.empty}
    ordered = sorted(distinct.values(), key=lambda choice: (choice.problem.key, choice.problem.m))
    layers = groupby(ordered, key=lambda choice: choice.problem.key)
    return [entry for _, layer in layers for entry in _layer_entries(device, list(layer))]


def _layer_entries(device: DeviceClass, layer: list[Choice]) -> Iterator[Entry]:
    """Each serves every m above the previous one's range, up to the end of its own bucket."""
    first_m = 1
    for (problem, ranked), following in zip(layer, [*layer[1:], None], strict=True):
        context = Context(device, problem)
        spec, time_us = _best_own(context, ranked)
        last_m = bucket_m(problem.m)
        if following:
            last_m = min(last_m, following.problem.m - 1)
        first_m, last_m = (_farthest_m(context, spec, m) for m in (first_m, last_m))
        was_library = bool(ranked) and ranked[0].spec.family not in OWN_FAMILY_NAMES
        replaced, replaced_time_us = ranked[0] if was_library else (None, None)
        yield Entry(
            problem=problem,
            m_range=range(first_m, last_m + 1),
            spec=Context(device, problem.with_m(last_m)).adopt(spec),
            plan=context.plan(spec),
            time_us=time_us,
            replaced=replaced,
            replaced_time_us=replaced_time_us,
        )
        first_m = last_m + 1


def _best_own(context: Context, ranked: Sequence[RankedSpec]) -> RankedSpec:
    for each in ranked:
        if _plan(context, each.spec):
            return each
    try:
        return RankedSpec(context.estimate(_OWN_KERNELS))
    except InfeasibleSpec as error:
        raise InfeasibleSpec(f"a bundle holds only our own kernels, and {error}") from None


def _farthest_m(context: Context, spec: LaunchSpec, wanted_m: int) -> int:
    """`wanted_m` if the same plan holds there, and otherwise the problem's own m."""
    here = context.plan(spec)
    there = _plan(Context(context.device, context.problem.with_m(wanted_m)), spec)
    # Shared memory varies with m only by padding, which spreads the blocks over the SMs.
    holds = there and replace(there, shared_bytes=here.shared_bytes) == here
    return wanted_m if holds else context.problem.m


def _plan(context: Context, spec: LaunchSpec) -> LaunchPlan | None:
    try:
        return context.plan(spec)
    except InfeasibleSpec:
        return None

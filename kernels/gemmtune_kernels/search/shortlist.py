"""Which of the cost model's candidates get to run, and how hard each effort tries.

The model knows roughly what is fast, but can misjudge a tile or a split of k, and hardly tells
finer choices apart. So beyond its few favourites the first heat spreads over tiles and splits, and
later heats look round whatever ran fastest.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gemmtune_kernels.problem.tuning import Effort
from gemmtune_kernels.search.ranking import supplier
from gemmtune_kernels.values.spec import LaunchSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchLimits:
    max_estimate_ratio: float
    """Specs estimated at over this many times the best stay out of the first heat."""
    first_heat: int
    """How many specs with an estimate run in it."""
    added_neighbours: tuple[int, ...]
    """For each later heat, how many neighbours of the leaders join it."""
    survivors: int
    """Of each heat."""
    finalists: int
    final_rounds: int
    heavy_final_s: float
    """How long heavy kernels race, so that they are ranked at the power cap and not in a burst."""


SEARCH_LIMITS = {
    Effort.QUICK: SearchLimits(
        max_estimate_ratio=1.5,
        first_heat=12,
        added_neighbours=(8,),
        survivors=3,
        finalists=2,
        final_rounds=7,
        heavy_final_s=0.0,
    ),
    Effort.DEFAULT: SearchLimits(
        max_estimate_ratio=1.7,
        first_heat=28,
        added_neighbours=(12, 8),
        survivors=6,
        finalists=4,
        final_rounds=15,
        heavy_final_s=0.2,
    ),
    Effort.EXHAUSTIVE: SearchLimits(
        max_estimate_ratio=2.5,
        first_heat=sys.maxsize,
        added_neighbours=(0,),
        survivors=24,
        finalists=8,
        final_rounds=31,
        heavy_final_s=0.4,
    ),
}
_LEADERS = 4


def shortlist(estimates_us: Mapping[LaunchSpec, float], limits: SearchLimits) -> list[LaunchSpec]:
    """The first heat's estimated specs, the most promising first. Every family has a place."""
    family_bests = [specs[0] for specs in _grouped(_ranked(estimates_us), lambda spec: spec.family)]
    promising = _promising(estimates_us, limits)
    # Within a tiling, another kernel says more than another setting of the same one.
    tilings = (_in_turns(_grouped(specs, _kernel)) for specs in _grouped(promising, _tiling))
    favourites = promising[: limits.first_heat // 4]
    in_order = dict.fromkeys([*family_bests, *favourites, *_in_turns(tilings)])
    return list(in_order)[: limits.first_heat]


def worth_compiling(
    estimates_us: Mapping[LaunchSpec, float], limits: SearchLimits
) -> list[LaunchSpec]:
    """The first heat, and all that may well join a later one, which would else wait for it."""
    promising = _promising(estimates_us, limits)
    likely_to_lead = {spec.family for spec in promising[: limits.first_heat]}
    later = (spec for spec in promising if spec.family in likely_to_lead)
    return list(dict.fromkeys([*shortlist(estimates_us, limits), *later]))


def neighbours(
    standings: Sequence[LaunchSpec], untried_us: Mapping[LaunchSpec, float], count: int
) -> list[LaunchSpec]:
    """The untried specs that differ least from the leaders, each of another tiling."""
    depths = _grouped(_ranked(untried_us), lambda spec: (_kernel(spec), spec.split_k))

    def nearest_first(leader: LaunchSpec) -> list[LaunchSpec]:
        """Each further depth or swizzle counts as half a step, or they would crowd out the rest."""
        steps = {
            spec: _changes(leader, spec) + place / 2
            for specs in depths
            if specs[0].family == leader.family
            for place, spec in enumerate(specs)
        }
        return sorted(steps, key=steps.__getitem__)

    leaders = [specs[0] for specs in _grouped(standings, _tiling)][:_LEADERS]
    return list(dict.fromkeys(_in_turns(map(nearest_first, leaders))))[:count]


def _ranked(estimates_us: Mapping[LaunchSpec, float]) -> list[LaunchSpec]:
    return sorted(estimates_us, key=lambda spec: (estimates_us[spec], spec))


def _promising(estimates_us: Mapping[LaunchSpec, float], limits: SearchLimits) -> list[LaunchSpec]:
    """Each supplier estimates in its own way, so a spec is held against its supplier's best."""
    ranked = _ranked(estimates_us)
    best_us = {supplier(spec): estimates_us[spec] for spec in reversed(ranked)}
    ratio = limits.max_estimate_ratio
    return [spec for spec in ranked if estimates_us[spec] <= ratio * best_us[supplier(spec)]]


def _kernel(spec: LaunchSpec) -> Hashable:
    return spec.family, spec.params


def _tiling(spec: LaunchSpec) -> Hashable:
    """How the work is cut up, which matters most."""
    params = dict(spec.params)
    return spec.family, params.get("tile_m"), params.get("tile_n"), spec.split_k


def _changes(one: LaunchSpec, other: LaunchSpec) -> int:
    changed_params = {name for name, _ in set(one.params) ^ set(other.params)}
    return len(changed_params) + (one.split_k != other.split_k)


def _grouped(
    specs: Iterable[LaunchSpec], key: Callable[[LaunchSpec], Hashable]
) -> list[list[LaunchSpec]]:
    """Groups come in the order of their first members."""
    groups = defaultdict(list)
    for spec in specs:
        groups[key(spec)].append(spec)
    return list(groups.values())


def _in_turns(groups: Iterable[Sequence[LaunchSpec]]) -> list[LaunchSpec]:
    """Every group's first, then every group's second, and so on."""
    return [spec for turn in itertools.zip_longest(*groups) for spec in turn if spec]

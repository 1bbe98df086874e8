"""Which of the cost model's candidates get to run, and how hard each effort tries.

The model knows roughly what is fast, but not which of two near designs is faster. So a shortlist
spreads over families, tiles and splits before it spends a place on a near twin.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gemmtune_kernels.spec import LaunchSpec
from gemmtune_kernels.tuning import Effort

_Item = TypeVar("_Item")
_ALL = sys.maxsize


@dataclass(frozen=True, slots=True, kw_only=True)
class Reach:
    horizon: float
    """Specs estimated at more than this many times the best never run, but for a family's best."""
    kernels: int
    """Each costs a compilation."""
    settings: int
    """Of each kernel, in the first heat."""
    siblings: int
    """Further settings of the kernels that lead the first heat, which join the second."""
    survivors: int
    """Of the first heat."""
    finalists: int
    final_rounds: int


REACH = {
    Effort.QUICK: Reach(
        horizon=1.5, kernels=5, settings=2, siblings=0, survivors=3, finalists=2, final_rounds=7
    ),
    Effort.DEFAULT: Reach(
        horizon=2.0, kernels=16, settings=3, siblings=24, survivors=8, finalists=4, final_rounds=15
    ),
    Effort.EXHAUSTIVE: Reach(
        horizon=4.0,
        kernels=_ALL,
        settings=_ALL,
        siblings=0,
        survivors=24,
        finalists=8,
        final_rounds=31,
    ),
}
_LEADING_KERNELS = 3


def shortlist(estimates_us: Mapping[LaunchSpec, float], reach: Reach) -> list[LaunchSpec]:
    """The first heat's own kernels, the most promising first."""
    ranked = sorted(estimates_us, key=lambda spec: (estimates_us[spec], spec))
    if not ranked:
        return []
    family_bests = [specs[0] for specs in _grouped(ranked, lambda spec: spec.family)]
    limit_us = reach.horizon * estimates_us[ranked[0]]
    in_sight = [spec for spec in ranked if estimates_us[spec] <= limit_us]

    bests = [specs[0] for specs in _grouped(in_sight, _kernel)]
    # Half of the places go by the estimate alone, and the rest to tiles that have none yet.
    trusted = bests[: reach.kernels // 2]
    chosen = list(dict.fromkeys([*family_bests, *trusted, *_in_turns(_grouped(bests, _tile))]))
    settings = {_kernel(specs[0]): specs for specs in _grouped(in_sight, _kernel)}
    return _in_turns(
        _spread(settings.get(_kernel(spec), [spec]))[: reach.settings]
        for spec in chosen[: max(reach.kernels, len(family_bests))]
    )


def siblings(
    leaders: Sequence[LaunchSpec], untried_us: Mapping[LaunchSpec, float], reach: Reach
) -> list[LaunchSpec]:
    """Untried settings of the kernels that ran fastest. They need no new compilation."""

    def neighbours(leader: LaunchSpec) -> list[LaunchSpec]:
        def distance(spec: LaunchSpec) -> tuple[int, float, LaunchSpec]:
            changes = sum(
                getattr(spec, name) != getattr(leader, name)
                for name in ("split_k", "stages", "swizzle")
            )
            return changes, untried_us[spec], spec

        return sorted((s for s in untried_us if _kernel(s) == _kernel(leader)), key=distance)

    candidates = filter(None, (neighbours(specs[0]) for specs in _grouped(leaders, _kernel)))
    return _in_turns(itertools.islice(candidates, _LEADING_KERNELS))[: reach.siblings]


def _kernel(spec: LaunchSpec) -> Hashable:
    return spec.family, spec.params


def _tile(spec: LaunchSpec) -> Hashable:
    params = dict(spec.params)
    return spec.family, params.get("tile_m"), params.get("tile_n")


def _spread(settings: Sequence[LaunchSpec]) -> list[LaunchSpec]:
    """Each split's best before any split's second."""
    return _in_turns(_grouped(settings, lambda spec: spec.split_k))


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """Groups come in the order of their first members."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _in_turns(groups: Iterable[Sequence[LaunchSpec]]) -> list[LaunchSpec]:
    """Every group's first, then every group's second, and so on."""
    return [spec for turn in itertools.zip_longest(*groups) for spec in turn if spec]

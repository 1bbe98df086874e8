"""Who goes on after a heat, and who wins a final. It only consumes timings."""

from collections.abc import Callable, Mapping

from gemmtune_kernels.backends import OWN_FAMILY_NAMES, is_optional
from gemmtune_kernels.problem.tuning import Timing
from gemmtune_kernels.values.spec import LaunchSpec

_SMALLEST_NOISE = 0.002
"""Two runs differ by this much even where the samples within each agree."""
_WIDEST_TIE = 0.005
_WIDEST_INCUMBENT_TIE = 0.015
"""However noisy a race is, nothing ties that is slower by more than these."""
_LASTING_LEAD = 0.01
"""A smaller lead, however clear in a race, comes and goes with the data and the graph round it."""


def is_own(spec: LaunchSpec) -> bool:
    return spec.family in OWN_FAMILY_NAMES


def supplier(spec: LaunchSpec) -> str:
    """Our families count as one, since a process that can run one of them can run them all."""
    return "gemmtune" if is_own(spec) else spec.family


def fastest_first(timings: Mapping[LaunchSpec, Timing]) -> list[LaunchSpec]:
    return sorted(timings, key=lambda spec: (timings[spec].median_us, spec))


def front_runners(
    timings: Mapping[LaunchSpec, Timing], most: int, margin: float
) -> list[LaunchSpec]:
    """Those that may be within `margin` of the fastest, and the best of each supplier."""
    ranked = fastest_first(timings)
    if not ranked:
        return []
    limit_us = timings[ranked[0]].median_us * (1 + margin)
    close = [spec for spec in ranked if timings[spec].low_us <= limit_us][:most]
    suppliers_bests = {supplier(spec): spec for spec in reversed(ranked)}.values()
    return [spec for spec in ranked if spec in close or spec in suppliers_bests]


def behind_baseline(
    timings: Mapping[LaunchSpec, Timing], baseline: LaunchSpec
) -> dict[LaunchSpec, float]:
    """Those over which the baseline has a lasting lead, and the share by which."""
    if baseline not in timings:
        return {}
    lags = {spec: _lag(timing, timings[baseline]) for spec, timing in timings.items()}
    return {spec: lag for spec, lag in lags.items() if lag > _LASTING_LEAD}


def winner(
    timings: Mapping[LaunchSpec, Timing],
    incumbent: LaunchSpec | None,
    baseline: LaunchSpec | None,
    overlaps: Callable[[LaunchSpec], bool],
) -> LaunchSpec:
    """What users run now, unless it is beaten: the incumbent, or else the baseline.

    Other ties follow a fixed order. Our own kernels come first in it, since they outlive an
    upgrade of a library, and among them those that gain from overlap, which a race does not time.
    Optional backends come last, since a client may lack them.
    """
    fastest = timings[fastest_first(timings)[0]]
    if incumbent and (its := timings.get(incumbent)) and _ties(its, fastest, _WIDEST_INCUMBENT_TIE):
        return incumbent
    if baseline and (its := timings.get(baseline)) and _lag(its, fastest) < _LASTING_LEAD:
        return baseline
    tied = (spec for spec, timing in timings.items() if _ties(timing, fastest, _WIDEST_TIE))
    return min(
        tied,
        key=lambda spec: (not overlaps(spec), not is_own(spec), is_optional(spec.family), spec),
    )


def _ties(timing: Timing, rival: Timing, widest: float) -> bool:
    lag, overlaps = _lag(timing, rival), timing.low_us <= rival.high_us
    return lag <= _SMALLEST_NOISE or (overlaps and lag <= widest)


def _lag(timing: Timing, rival: Timing) -> float:
    return timing.median_us / rival.median_us - 1

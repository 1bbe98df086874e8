"""Every candidate of one search, and what has become of it so far."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from gemmtune_kernels.context import Context, Estimate, Limits
from gemmtune_kernels.device import DeviceClass
from gemmtune_kernels.errors import InfeasibleSpec
from gemmtune_kernels.families.kernel import Setting
from gemmtune_kernels.problem import Problem
from gemmtune_kernels.spec import LaunchSpec
from gemmtune_kernels.tuning import Candidate, Fate, Timing, TuneRequest


class Field:
    def __init__(self, device: DeviceClass, request: TuneRequest) -> None:
        self._context = context = Context(device, request.problem)
        self._limits = Limits(families=request.families)
        self.untried_us = dict(_estimates(device, request.problem, self._limits))
        """Own kernels that have not been let in yet, with their estimated times."""
        self.candidates = {
            spec: Candidate(spec, Fate.PRUNED, "estimated slower", estimate_us)
            for spec, estimate_us in self.untried_us.items()
        }
        for kernel, reason in context.filter().dropped.items():
            self.note(kernel.spec(Setting()), Fate.INFEASIBLE, reason)

        self.casualties = {casualty.spec for casualty in request.casualties}
        for casualty in request.casualties:
            self.note(casualty.spec, casualty.fate, casualty.reason)

        self.incumbent = None
        if request.incumbent and self.may_win(request.incumbent):
            with suppress(InfeasibleSpec):
                self.incumbent = context.adopt(request.incumbent)

    def may_win(self, spec: LaunchSpec) -> bool:
        return self._limits.allows_family(spec.family)

    def note(
        self, spec: LaunchSpec, fate: Fate, reason: str = "", timing: Timing | None = None
    ) -> None:
        self.untried_us.pop(spec, None)
        known = self.candidates.get(spec) or Candidate(spec, fate)
        self.candidates[spec] = replace(known, fate=fate, reason=reason, timing=timing)

    def no_winner(self) -> InfeasibleSpec:
        """The error for a search that has nobody left."""
        try:
            self._context.estimate(self._limits)
        except InfeasibleSpec as error:
            return error
        out = [c for c in self.candidates.values() if self.may_win(c.spec)]
        tried = [c for c in out if c.fate is not Fate.INFEASIBLE] or out
        counts = Counter(c.fate for c in tried)
        last_of_fate = {c.fate: c for c in tried}
        reasons = "; ".join(
            f"{count} {fate.replace('_', ' ')} ({last_of_fate[fate].reason})"
            for fate, count in counts.items()
        )
        return InfeasibleSpec(f"no candidate for {self._context.problem} is left: {reasons}")


@lru_cache(maxsize=32)
def _estimates(device: DeviceClass, problem: Problem, limits: Limits) -> tuple[Estimate, ...]:
    """A problem is planned once to compile ahead, and again soon after to be tuned."""
    return tuple(Context(device, problem).candidates(limits))

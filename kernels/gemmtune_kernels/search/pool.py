"""Every candidate of one search, and what has become of it so far."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from gemmtune_kernels import backends
from gemmtune_kernels.backends.backend import Estimate
from gemmtune_kernels.backends.families.kernel import Setting
from gemmtune_kernels.backends.families.planner import Planner
from gemmtune_kernels.planning.context import Context, Limits
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.tuning import Candidate, Outcome, Timing, TuneRequest
from gemmtune_kernels.search.gpu import Gpu
from gemmtune_kernels.search.ranking import is_own
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.errors import InfeasibleSpec
from gemmtune_kernels.values.spec import LaunchSpec


class CandidatePool:
    def __init__(self, gpu: Gpu, request: TuneRequest) -> None:
        device, problem = gpu.device_class, request.problem
        self._context = context = Context(device, problem)
        self._installed = dict(gpu.environment.fingerprints).keys()
        self._allowed_to_win = Limits(families=request.families)
        self._allowed_to_enter = _entrants(gpu, request)

        baseline = backends.baseline(problem, device)
        self.baseline = baseline if baseline and baseline.family in self._installed else None
        self.untried_us = estimates_us(gpu, request)
        """The specs that have an estimate and have not run yet, with their estimated times."""
        self.candidates = {
            spec: Candidate(spec, Outcome.PRUNED, "estimated slower", estimate_us)
            for spec, estimate_us in self.untried_us.items()
        }
        for kernel, reason in context.filter().dropped.items():
            self.note(kernel.spec(Setting()), Outcome.INFEASIBLE, reason)

        self.crashed = {candidate.spec for candidate in request.crashed}
        for candidate in request.crashed:
            self.note(candidate.spec, candidate.outcome, candidate.reason)

        self.incumbent = None
        if request.incumbent and self.may_win(request.incumbent):
            with suppress(InfeasibleSpec):
                self.incumbent = context.adopt(request.incumbent)

    def may_win(self, spec: LaunchSpec) -> bool:
        return spec.family in self._installed and self._allowed_to_win.allows_family(spec.family)

    def may_enter(self, spec: LaunchSpec) -> bool:
        """Whether it may at least become a runner-up."""
        return spec.family in self._installed and self._allowed_to_enter.allows_family(spec.family)

    def runs_everywhere(self, spec: LaunchSpec) -> bool:
        """A library's other algorithms may be bound to the version that the worker has."""
        return is_own(spec) or (spec == self.baseline and not backends.is_optional(spec.family))

    def gains_from_overlap(self, spec: LaunchSpec) -> bool:
        """It is known only of our own kernels."""
        planner = Planner(self._context.problem, self._context.device)
        return is_own(spec) and planner.gains_from_overlap(spec)

    def note(
        self, spec: LaunchSpec, outcome: Outcome, reason: str = "", timing: Timing | None = None
    ) -> None:
        self.untried_us.pop(spec, None)
        known = self.candidates.get(spec) or Candidate(spec, outcome)
        self.candidates[spec] = replace(known, outcome=outcome, reason=reason, timing=timing)

    def no_winner(self) -> InfeasibleSpec:
        """The error for a search that has nobody left."""
        out = [c for c in self.candidates.values() if self.may_win(c.spec)]
        tried = [c for c in out if c.outcome is not Outcome.INFEASIBLE]
        if not tried:
            known = set(self._allowed_to_win.families) & set(backends.family_names())
            if lacking := sorted(known - self._installed):
                return InfeasibleSpec(f"this worker lacks {', '.join(lacking)}")
            try:
                self._context.estimate(self._allowed_to_win)
            except InfeasibleSpec as error:
                if all(is_own(c.spec) for c in out):  # Otherwise a library has said more.
                    return error
            tried = out
        counts = Counter(c.outcome for c in tried)
        last_of_outcome = {c.outcome: c for c in tried}
        reasons = "; ".join(
            f"{count} {outcome.replace('_', ' ')} ({last_of_outcome[outcome].reason})"
            for outcome, count in counts.items()
        )
        return InfeasibleSpec(f"no candidate for {self._context.problem} is left: {reasons}")


def estimates_us(gpu: Gpu, request: TuneRequest) -> dict[LaunchSpec, float]:
    """Each spec that may enter the race and has an estimate."""
    installed = dict(gpu.environment.fingerprints)
    estimates = _estimates(gpu.device_class, request.problem, _entrants(gpu, request))
    return {spec: time_us for spec, time_us in estimates if spec.family in installed}


def _entrants(gpu: Gpu, request: TuneRequest) -> Limits:
    named = dict(gpu.environment.fingerprints).keys() & request.families
    if named and all(map(backends.is_optional, named)):
        # Our own kernels race as well, as runners-up for the clients that lack the winner.
        return Limits(families=(*sorted(named), *backends.OWN_FAMILY_NAMES))
    return Limits(families=request.families)


@lru_cache(maxsize=32)
def _estimates(device: DeviceClass, problem: Problem, limits: Limits) -> tuple[Estimate, ...]:
    """A problem is planned once to compile ahead, and again soon after to be tuned."""
    return tuple(Context(device, problem).candidates(limits))

"""Finding the fastest kernel that is right.

Each candidate first runs alone and is verified. Two heats thin the field, the second also trying
more settings of the leading kernels. Those left are verified across the range of m that they
would serve, and timed afresh in a final, so that the stored figure is nobody's lucky sample.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from gemmtune_kernels.buckets import served_range
from gemmtune_kernels.context import Context, Limits
from gemmtune_kernels.errors import InfeasibleSpec, InvalidProblem
from gemmtune_kernels.families.cublaslt import DEFAULT_SPEC
from gemmtune_kernels.families.kernel import Setting
from gemmtune_kernels.measure.criteria import (
    AnyOf,
    ConfidenceInterval,
    IterationCount,
    StoppingCriterion,
    TimeBudget,
)
from gemmtune_kernels.measure.gpu import Gpu, Rejected, Track, Watch, unwatched
from gemmtune_kernels.measure.ranking import fastest_first, front_runners, is_library, winner
from gemmtune_kernels.measure.shortlist import REACH, shortlist, siblings
from gemmtune_kernels.spec import LaunchSpec
from gemmtune_kernels.tuning import Candidate, Fate, Timing, TuneRequest, TuneResult

Timings = dict[LaunchSpec, Timing]

_HEAT = IterationCount(3)
_FIRST_MARGIN, _SECOND_MARGIN = 0.08, 0.03
_FINAL_PRECISION = 0.003
_ADMISSION_SHARE = 0.4
"""Of a time budget, after which no more candidates are let in. Racing them takes the rest."""


def tune(gpu: Gpu, request: TuneRequest, watch: Watch = unwatched) -> TuneResult:
    """Raises `InfeasibleSpec` if no kernel can run the problem or none is right."""
    if request.problem.empty:
        raise InvalidProblem(f"{request.problem} has no output, so there is nothing to tune")
    field = _Field(gpu, request)
    with gpu.track(request.problem, watch) as track:
        return _Search(gpu, request, field, track).run()


def anticipate(gpu: Gpu, requests: Iterable[TuneRequest]) -> None:
    """Start compiling for requests that are soon to come."""
    for request in requests:
        if not request.problem.empty:
            gpu.compile_ahead(request.problem, _Field(gpu, request).shortlist)


def checkpoints(m: int) -> list[int]:
    """Where a winner at `m` is also verified: both ends of the range it serves, and an odd m."""
    served = served_range(m)
    odd = served[len(served) // 2] | 1
    return sorted({served[0], served[-1], *([odd] if odd in served else [])})


class _Field:
    """Every candidate, and what has become of it so far."""

    def __init__(self, gpu: Gpu, request: TuneRequest) -> None:
        self.started_s = time.perf_counter()
        self._families = request.families
        context = Context(gpu.device_class, request.problem)
        self.candidates: dict[LaunchSpec, Candidate] = {}
        for kernel, reason in context.filter().dropped.items():
            self.note(kernel.spec(Setting()), Fate.INFEASIBLE, reason)
        self.untried_us = {
            spec: time_us
            for spec, time_us in context.candidates(Limits(families=request.families))
            if not is_library(spec)
        }
        for spec, time_us in self.untried_us.items():
            self.candidates[spec] = Candidate(spec, Fate.PRUNED, "estimated slower", time_us)
        self.casualties = {casualty.spec for casualty in request.casualties}
        for casualty in request.casualties:
            self.note(casualty.spec, casualty.fate, casualty.reason)
            self.untried_us.pop(casualty.spec, None)
        self.shortlist = shortlist(self.untried_us, REACH[request.effort])

        self.incumbent = None
        if request.incumbent and self.may_win(request.incumbent):
            with suppress(InfeasibleSpec):
                self.incumbent = context.adopt(request.incumbent)

    def may_win(self, spec: LaunchSpec) -> bool:
        return not self._families or spec.family in self._families

    def note(
        self, spec: LaunchSpec, fate: Fate, reason: str = "", timing: Timing | None = None
    ) -> None:
        known = self.candidates.get(spec) or Candidate(spec, fate)
        self.candidates[spec] = replace(known, fate=fate, reason=reason, timing=timing)

    def why_nothing_won(self) -> str:
        """The commonest reason among the candidates that got furthest."""
        fates = list(Fate)
        considered = [c for c in self.candidates.values() if self.may_win(c.spec)]
        if not considered:
            return f"no kernel belongs to {' or '.join(self._families)}"
        furthest = max((c.fate for c in considered), key=fates.index)
        reasons = Counter(c.reason for c in considered if c.fate is furthest)
        return f"{reasons.total()} {furthest.replace('_', ' ')} ({reasons.most_common(1)[0][0]})"


class _Search:
    def __init__(self, gpu: Gpu, request: TuneRequest, field: _Field, track: Track) -> None:
        self._gpu, self._request, self._field, self._track = gpu, request, field, track
        self._reach = REACH[request.effort]
        self._budget_s = math.inf if request.budget_s is None else request.budget_s
        self._errors: dict[LaunchSpec, float | None] = {}
        """Of those that may win and have been right so far."""
        self._right_everywhere: set[LaunchSpec] = set()
        self._baseline: list[LaunchSpec] = []

    def run(self) -> TuneResult:
        field = self._field
        self._gpu.compile_ahead(self._request.problem, field.shortlist)
        library = [s for s in self._track.library_specs() if s == DEFAULT_SPEC or field.may_win(s)]
        self._admit([*library, *filter(None, [field.incumbent]), *field.shortlist])
        while not self._errors and (more := shortlist(field.untried_us, self._reach)):
            self._admit(more)

        timings = self._compete()
        conditions = self._track.conditions()
        if conditions.disturbance and self._elapsed_s < self._budget_s / 2:
            timings = self._compete()
            conditions = self._track.conditions()

        finalists = self._contenders(timings)
        for spec, timing in finalists.items():
            field.note(spec, Fate.FINALIST, timing=timing)
        best = winner(finalists, field.incumbent)
        return TuneResult(
            problem=self._request.problem,
            spec=best,
            timing=finalists[best],
            baseline=timings.get(DEFAULT_SPEC),
            error=self._errors[best],
            runners_up=tuple(field.candidates[s] for s in fastest_first(finalists) if s != best),
            candidates=tuple(field.candidates.values()),
            fingerprint=dict(self._gpu.environment.fingerprints)[best.family],
            conditions=conditions,
            elapsed_s=self._elapsed_s,
        )

    def _compete(self) -> Timings:
        """The heats and the final, whose timings it returns."""
        reach = self._reach
        first = self._contenders(self._race(list(self._errors), _HEAT))
        newcomers = self._admit(siblings(fastest_first(first), self._field.untried_us, reach))
        heat = [*front_runners(first, reach.survivors, _FIRST_MARGIN), *newcomers]
        second = self._contenders(self._race(heat, _HEAT)) if len(heat) > reach.finalists else first

        finalists = self._verified_finalists(first, second)
        precise = ConfidenceInterval(
            relative_error=_FINAL_PRECISION, max_samples=reach.final_rounds
        )
        criterion: StoppingCriterion = precise
        if math.isfinite(self._budget_s):
            criterion = AnyOf(precise, TimeBudget(max(self._budget_s - self._elapsed_s, 0)))
        return self._race(list(dict.fromkeys([*finalists, *self._baseline])), criterion)

    def _admit(self, specs: Sequence[LaunchSpec]) -> list[LaunchSpec]:
        """Run each alone and verify it. Returns those that may now win."""
        field, admitted = self._field, []
        for spec in dict.fromkeys(specs):
            if spec in field.casualties:
                continue
            field.untried_us.pop(spec, None)
            first_of_kind = all(is_library(spec) != is_library(other) for other in self._errors)
            late = self._elapsed_s > _ADMISSION_SHARE * self._budget_s
            if late and not first_of_kind and spec != field.incumbent:
                field.note(spec, Fate.PRUNED, "out of time")
                continue
            try:
                error = self._track.check(spec)
            except Rejected as rejection:
                field.note(spec, rejection.fate, str(rejection))
                ran = rejection.fate is Fate.WRONG
            else:
                ran = True
                if field.may_win(spec):
                    self._errors[spec] = error
                    admitted.append(spec)
                else:
                    field.note(spec, Fate.OUTRUN, "only timed as the baseline")
            if ran and spec == DEFAULT_SPEC:  # Even if too coarse to win, it is what users have.
                self._baseline = [spec]
        return admitted

    def _race(self, specs: list[LaunchSpec], criterion: StoppingCriterion) -> Timings:
        timings = self._track.race(specs, criterion) if specs else {}
        for spec in specs:
            if spec not in timings:
                self._disqualify(spec, Fate.FAILED, "could not be captured in a CUDA graph")
            elif spec in self._errors:
                self._field.note(spec, Fate.OUTRUN, timing=timings[spec])
        return timings

    def _verified_finalists(self, first: Timings, second: Timings) -> list[LaunchSpec]:
        """The best of the heats that are right at every m that they would serve."""
        while True:
            standings = self._contenders(first | second)
            finalists = front_runners(standings, self._reach.finalists, _SECOND_MARGIN)
            finalists += [s for s in (self._field.incumbent, DEFAULT_SPEC) if s and s in standings]
            unproven = [s for s in dict.fromkeys(finalists) if s not in self._right_everywhere]
            if not unproven:
                return finalists
            for m in checkpoints(self._request.problem.m):
                for spec in unproven:
                    if spec in self._errors:
                        self._verify_at(spec, m)
            self._right_everywhere.update(unproven)

    def _verify_at(self, spec: LaunchSpec, m: int) -> None:
        try:
            error = self._track.check(spec, m)
        except Rejected as rejection:
            if rejection.fate is not Fate.INFEASIBLE:  # A client would refuse it there too.
                self._disqualify(spec, rejection.fate, f"at m = {m}: {rejection}")
        else:
            if error is not None:
                self._errors[spec] = max(error, self._errors[spec] or 0.0)

    def _disqualify(self, spec: LaunchSpec, fate: Fate, reason: str) -> None:
        self._errors.pop(spec, None)
        self._field.note(spec, fate, reason)

    def _contenders(self, timings: Timings) -> Timings:
        contenders = {spec: timing for spec, timing in timings.items() if spec in self._errors}
        if not contenders:
            reason = self._field.why_nothing_won()
            raise InfeasibleSpec(f"no kernel can serve {self._request.problem}: {reason}")
        return contenders

    @property
    def _elapsed_s(self) -> float:
        return time.perf_counter() - self._field.started_s

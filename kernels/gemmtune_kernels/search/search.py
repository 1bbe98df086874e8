"""Finding the fastest kernel that is right.

Each candidate first runs alone and is verified. Heats thin them out, the later ones also trying
the neighbours of the leaders. Those left are verified across the range of m that they
would serve, and timed afresh in a final, so that the stored figure is nobody's lucky sample.
Heavy kernels rank differently at the power cap and in a burst, so they sprint before the final.
Where the worker has vLLM, its kernels join the final alone, and the fastest is the baseline.
Timings from different races are never compared, since clocks drift between them.
"""

import math
import time
from collections.abc import Iterable, Sequence

from gemmtune_kernels.backends import vllm
from gemmtune_kernels.problem.buckets import served_range
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.tuning import Outcome, Timing, TuneRequest, TuneResult
from gemmtune_kernels.search.gpu import Gpu, LaunchListener, Rejected, Testbed, ignore_launch
from gemmtune_kernels.search.pool import CandidatePool, estimates_us
from gemmtune_kernels.search.ranking import (
    behind_baseline,
    fastest_first,
    front_runners,
    supplier,
    winner,
)
from gemmtune_kernels.search.shortlist import SEARCH_LIMITS, neighbours, shortlist, worth_compiling
from gemmtune_kernels.timing.criteria import (
    AnyOf,
    ConfidenceInterval,
    IterationCount,
    StoppingCriterion,
    TimeBudget,
)
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.spec import LaunchSpec

Timings = dict[LaunchSpec, Timing]

LOOK_AHEAD = 16
"""How many requests to `anticipate`. A layer's large m need the kernels that compile longest."""

_HEAT = _SPRINT = IterationCount(3)
_HEAT_MARGIN, _FINAL_MARGIN = 0.08, 0.03
_FINAL_PRECISION = 0.003
_HEAVY_ROWS = 128
"""From this many rows to each weight matrix, a large layer draws all the power there is."""
_LONG_READ_BYTES = 100_000_000
"""With such a weight, memory is seldom idle, and half as many rows are enough."""
_ADMISSION_SHARE = 0.4
"""Of a time budget, after which no more candidates are let in. Racing them takes the rest."""


def tune(gpu: Gpu, request: TuneRequest, on_launch: LaunchListener = ignore_launch) -> TuneResult:
    """Raises `InfeasibleSpec` if no kernel can run the problem, or none is right.

    However small the budget, the baseline, the incumbent and a kernel of each supplier are tried.
    """
    if request.problem.empty:
        raise InvalidProblem(f"{request.problem} has no output, so there is nothing to tune")
    with gpu.testbed(request.problem, on_launch) as testbed:
        return _Search(gpu, request, testbed).run()


def anticipate(gpu: Gpu, requests: Iterable[TuneRequest]) -> None:
    """Start compiling for requests that are soon to come."""
    for request in requests:
        if not request.problem.empty:
            specs = worth_compiling(estimates_us(gpu, request), SEARCH_LIMITS[request.effort])
            gpu.compile_ahead(request.problem, specs)


def checkpoints(m: int) -> list[int]:
    """Where a winner at `m` is also verified: both ends of the range it serves, and an odd m."""
    served = served_range(m)
    odd = served[len(served) // 2] | 1
    return sorted({served[0], served[-1], *([odd] if odd in served else [])})


def _is_heavy(problem: Problem) -> bool:
    is_long = problem.format.matrix_bytes(problem.weight) >= _LONG_READ_BYTES
    return problem.m >= _HEAVY_ROWS // (2 if is_long else 1) * max(problem.groups, 1)


class _Search:
    def __init__(self, gpu: Gpu, request: TuneRequest, testbed: Testbed) -> None:
        self._started_s = time.perf_counter()
        self._gpu, self._problem, self._testbed = gpu, request.problem, testbed
        self._pool = CandidatePool(gpu, request)
        self._limits = SEARCH_LIMITS[request.effort]
        self._is_heavy = _is_heavy(self._problem)
        self._budget_s = math.inf if request.budget_s is None else request.budget_s
        self._errors: dict[LaunchSpec, float | None] = {}
        """Of the contenders: those that may win or be a runner-up, and have been right so far."""
        self._checked_in_range: set[LaunchSpec] = set()
        self._baseline: list[LaunchSpec] = []
        self._unchecked_vllm: list[LaunchSpec] = []
        self._vllm: list[LaunchSpec] = []
        self._sprint_lags: dict[LaunchSpec, float] = {}
        """Of the finalists that may not win, since they lost to the baseline in a burst."""

    def run(self) -> TuneResult:
        pool = self._pool
        estimated = self._next_shortlist()
        suggestions = self._testbed.suggestions()
        self._unchecked_vllm = [s for s in suggestions if s in vllm.KERNELS]
        suggested = filter(pool.may_enter, suggestions)
        self._admit([*filter(None, [pool.baseline, *suggested, pool.incumbent]), *estimated])

        timings = self._compete()
        conditions = self._testbed.conditions()
        if conditions.disturbance and self._elapsed_s < self._budget_s / 2:
            timings = self._compete()
            conditions = self._testbed.conditions()

        finalists = self._contenders(timings)
        for spec, timing in finalists.items():
            lag = self._sprint_lags.get(spec)
            reason = f"{lag:.1%} slower than the baseline on a rested GPU" if lag else ""
            pool.note(spec, Outcome.FINALIST, reason, timing)
        allowed = {spec: timing for spec, timing in finalists.items() if pool.may_win(spec)}
        if not allowed:
            raise pool.no_winner()
        eligible = {s: timing for s, timing in allowed.items() if s not in self._sprint_lags}
        best = winner(eligible or allowed, pool.incumbent, pool.baseline, pool.gains_from_overlap)
        ranked = sorted(fastest_first(finalists), key=lambda spec: spec in self._sprint_lags)
        baseline = self._fastest_of_vllm(timings) or pool.baseline
        return TuneResult(
            problem=self._problem,
            spec=best,
            timing=finalists[best],
            baseline=timings.get(baseline) if baseline else None,
            error=self._errors[best],
            runners_up=tuple(pool.candidates[spec] for spec in ranked if spec != best),
            candidates=tuple(pool.candidates.values()),
            fingerprint=dict(self._gpu.environment.fingerprints)[best.family],
            conditions=conditions,
            elapsed_s=self._elapsed_s,
        )

    def _compete(self) -> Timings:
        """The final's timings. If a finalist fails, the heats are run again without it."""
        pool = self._pool
        while self._errors or pool.untried_us:
            while pool.untried_us and not any(map(pool.runs_everywhere, self._errors)):
                self._admit(self._next_shortlist())
            finalists = self._heats()
            if self._right_in_range(finalists):
                self._admit_vllm()
                self._sprint_lags = self._sprint(finalists)
                finalists = [spec for spec in finalists if spec in self._errors]
                entrants = [*finalists, *self._baseline, *self._vllm]
                timings = self._race(entrants, self._final_criterion())
                if finalists and all(spec in self._errors for spec in finalists):
                    return timings
        raise pool.no_winner()

    def _heats(self) -> list[LaunchSpec]:
        pool, limits = self._pool, self._limits
        timings = self._contenders(self._race(list(self._errors), _HEAT))
        for count in limits.added_neighbours:
            added = neighbours(fastest_first(timings), pool.untried_us, count)
            self._gpu.compile_ahead(self._problem, added)
            survivors = front_runners(timings, limits.survivors, _HEAT_MARGIN)
            timings = self._contenders(self._race([*survivors, *self._admit(added)], _HEAT))
        always_final = [s for s in (pool.incumbent, pool.baseline) if s and s in self._errors]
        return [*front_runners(timings, limits.finalists, _FINAL_MARGIN), *always_final]

    def _next_shortlist(self) -> list[LaunchSpec]:
        specs = shortlist(self._pool.untried_us, self._limits)
        self._gpu.compile_ahead(self._problem, specs)
        return specs

    def _admit(self, specs: Sequence[LaunchSpec]) -> list[LaunchSpec]:
        """Run each alone and verify it. Returns the new contenders."""
        pool = self._pool
        for spec in dict.fromkeys(specs):
            if spec in pool.crashed:
                continue
            first_of_supplier = supplier(spec) not in map(supplier, self._errors)
            late = self._elapsed_s > _ADMISSION_SHARE * self._budget_s
            if late and not first_of_supplier and spec != pool.incumbent:
                pool.note(spec, Outcome.PRUNED, "out of time")
                continue
            try:
                error = self._testbed.check(spec)
            except Rejected as rejection:
                pool.note(spec, rejection.outcome, str(rejection))
            else:
                contends = pool.may_enter(spec)
                pool.note(spec, Outcome.OUTRUN, "" if contends else "only the baseline")
                if contends:
                    self._errors[spec] = error
            # Even a baseline that rounds too coarsely to win is what users have.
            if spec == pool.baseline and pool.candidates[spec].outcome in (
                Outcome.OUTRUN,
                Outcome.WRONG,
            ):
                self._baseline = [spec]
        return [spec for spec in specs if spec in self._errors]

    def _admit_vllm(self) -> None:
        """Importing and compiling these is slow, and does not count against the budget."""
        began_s = self._elapsed_s
        for spec in self._unchecked_vllm:
            if spec not in self._pool.crashed:
                try:
                    self._testbed.check(spec)
                    self._vllm.append(spec)
                except Rejected as rejection:
                    self._pool.note(spec, rejection.outcome, str(rejection))
        self._unchecked_vllm = []
        self._budget_s += self._elapsed_s - began_s

    def _fastest_of_vllm(self, final: Timings) -> LaunchSpec | None:
        """None of them is noted as a finalist, since a finalist may be pinned."""
        ranked = fastest_first({spec: final[spec] for spec in self._vllm if spec in final})
        for spec in ranked:
            reason = "only the baseline" if spec == ranked[0] else f"vLLM has {ranked[0]}"
            self._pool.note(spec, Outcome.OUTRUN, reason, final[spec])
        return next(iter(ranked), None)

    def _race(self, specs: Sequence[LaunchSpec], criterion: StoppingCriterion) -> Timings:
        specs = list(dict.fromkeys(specs))
        timings = self._testbed.race(specs, criterion) if specs else {}
        for spec in specs:
            if spec not in timings:
                self._disqualify(spec, Outcome.FAILED, "could not be captured in a CUDA graph")
            elif spec in self._errors:
                self._pool.note(spec, Outcome.OUTRUN, timing=timings[spec])
        return timings

    def _right_in_range(self, specs: Sequence[LaunchSpec]) -> bool:
        unchecked = [spec for spec in dict.fromkeys(specs) if spec not in self._checked_in_range]
        self._checked_in_range.update(unchecked)
        for m in checkpoints(self._problem.m):
            for spec in filter(self._errors.__contains__, unchecked):
                try:
                    if (error := self._testbed.check(spec, m)) is not None:
                        self._errors[spec] = max(error, self._errors[spec] or 0.0)
                except Rejected as rejection:
                    if rejection.outcome is not Outcome.INFEASIBLE:
                        self._disqualify(spec, rejection.outcome, f"at m = {m}: {rejection}")
        return bool(specs) and all(spec in self._errors for spec in specs)

    def _sprint(self, finalists: Sequence[LaunchSpec]) -> dict[LaunchSpec, float]:
        baseline = self._pool.baseline
        at_stake = self._is_heavy and self._limits.heavy_final_s and baseline in finalists
        if not baseline or not at_stake or self._elapsed_s > self._budget_s / 2:
            return {}
        if not self._testbed.rest():
            return {}
        return behind_baseline(self._race(finalists, _SPRINT), baseline)

    def _final_criterion(self) -> StoppingCriterion:
        rounds = self._limits.final_rounds
        enough: StoppingCriterion = ConfidenceInterval(0.95, _FINAL_PRECISION, rounds)
        if self._is_heavy:
            enough = TimeBudget(self._limits.heavy_final_s, min_samples=rounds)
        if math.isinf(self._budget_s):
            return enough
        return AnyOf(enough, TimeBudget(max(self._budget_s - self._elapsed_s, 0)))

    def _disqualify(self, spec: LaunchSpec, outcome: Outcome, reason: str) -> None:
        self._errors.pop(spec, None)
        self._pool.note(spec, outcome, reason)

    def _contenders(self, timings: Timings) -> Timings:
        return {spec: timing for spec, timing in timings.items() if spec in self._errors}

    @property
    def _elapsed_s(self) -> float:
        return time.perf_counter() - self._started_s

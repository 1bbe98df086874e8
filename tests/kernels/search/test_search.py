from dataclasses import replace

import pytest

from gemmtune_kernels.backends.cublaslt.backend import DEFAULT_SPEC
from gemmtune_kernels.backends.families.planner import Planner
from gemmtune_kernels.problem.buckets import served_range
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.tuning import Candidate, Effort, Outcome, TuneRequest
from gemmtune_kernels.search.search import anticipate, checkpoints, tune
from gemmtune_kernels.values.errors import InfeasibleSpec, InvalidProblem
from tests.kernels.search.scripted import HEURISTIC, ScriptedGpu

PROBLEM = Problem(64, 4096, 4096)


@pytest.fixture
def gpu():
    """Its first-ranked spec is clearly the fastest."""
    gpu = ScriptedGpu(PROBLEM)
    gpu.times_us[gpu.ranked[0]] *= 0.9
    return gpu


def search(gpu, **options):
    return tune(gpu, TuneRequest(problem=PROBLEM, **options))


def candidate(result, spec):
    return next(each for each in result.candidates if each.spec == spec)


def tried(gpu):
    return [spec for spec, m in gpu.checks if m is None]


def test_the_fastest_wins_with_its_time_from_the_final(gpu):
    gpu.slowdown_per_race = 0.2
    result = search(gpu)
    final = gpu.races[-1]
    assert result.spec == gpu.ranked[0]
    assert (result.timing, result.baseline) == (final[result.spec], final[DEFAULT_SPEC])
    assert all(each.timing == final[each.spec] for each in result.runners_up)
    assert (result.fingerprint, result.error) == (f"{result.spec.family} digest", 0.6)


def test_every_candidate_is_accounted_for_and_the_heats_narrow(gpu):
    result = search(gpu)
    assert {each.spec for each in result.candidates} >= {*gpu.ranked, *gpu.library}
    assert all(each.reason or each.timing for each in result.candidates)
    assert len(gpu.ranked) > len(gpu.races[0]) > len(gpu.races[1]) > len(gpu.races[-1])


def test_more_effort_tries_more(gpu):
    counts = []
    for effort in Effort:
        gpu.checks.clear()
        search(gpu, effort=effort)
        counts.append(len(tried(gpu)))
    assert counts[0] < counts[1] < counts[2]


def test_a_spec_that_the_model_underrates_is_found_through_a_neighbour(gpu):
    search(gpu)
    latecomer = next(spec for spec in gpu.races[1] if spec not in gpu.races[0])
    gpu.times_us[latecomer] = gpu.best_us / 2
    assert search(gpu).spec == latecomer


@pytest.mark.parametrize("library_factor", [0.3, 3])
def test_the_best_of_both_kinds_is_verified_and_kept(gpu, library_factor):
    gpu.times_us[HEURISTIC] = library_factor * gpu.best_us
    gpu.times_us[DEFAULT_SPEC] = 1.1 * gpu.times_us[HEURISTIC]
    result = search(gpu)
    kept = {result.spec, *(each.spec for each in result.runners_up)}
    assert kept >= {gpu.ranked[0], HEURISTIC}
    assert {(spec, m) for spec in kept for m in checkpoints(PROBLEM.m)} <= set(gpu.checks)


def test_limited_families_give_their_best_and_still_a_baseline(gpu):
    gpu.times_us[DEFAULT_SPEC] = gpu.best_us / 2
    result = search(gpu, families=("portable",), incumbent=DEFAULT_SPEC)
    best_us = min(t for spec, t in gpu.times_us.items() if spec.family == "portable")
    assert {result.spec.family, *(each.spec.family for each in result.runners_up)} == {"portable"}
    assert result.timing.median_us == pytest.approx(best_us, rel=0.005)
    assert result.baseline.median_us == gpu.best_us / 2


@pytest.mark.parametrize("m", [None, *checkpoints(PROBLEM.m)])
def test_a_fast_kernel_that_is_wrong_anywhere_never_wins(gpu, m):
    wrong = gpu.ranked[0]
    gpu.outcomes[wrong, m] = Outcome.WRONG
    result = search(gpu, incumbent=wrong)
    assert wrong not in (result.spec, *(each.spec for each in result.runners_up))
    assert candidate(result, wrong).outcome is Outcome.WRONG
    assert result.timing.median_us < 1.05 * gpu.best_us


def test_a_kernel_that_merely_refuses_another_m_may_win(gpu):
    gpu.outcomes[gpu.ranked[0], 49] = Outcome.INFEASIBLE
    assert search(gpu).spec == gpu.ranked[0]


def test_a_wrong_default_is_the_baseline_and_not_the_winner(gpu):
    gpu.times_us[DEFAULT_SPEC] = gpu.best_us / 2
    gpu.outcomes[DEFAULT_SPEC, None] = Outcome.WRONG
    result = search(gpu)
    assert (result.spec, result.baseline.median_us) == (gpu.ranked[0], gpu.best_us / 2)


def test_a_kernel_that_cannot_be_captured_never_wins(gpu):
    gpu.uncapturable.add(gpu.ranked[0])
    assert candidate(search(gpu), gpu.ranked[0]).outcome is Outcome.FAILED


def test_a_candidate_that_crashed_is_reported_and_not_run_again(gpu):
    crashed = tuple(
        Candidate(spec, Outcome.FAULTED, "illegal address")
        for spec in (gpu.ranked[0], DEFAULT_SPEC)
    )
    result = search(gpu, crashed=crashed, incumbent=gpu.ranked[0])
    assert not {gpu.ranked[0], DEFAULT_SPEC} & set(tried(gpu))
    assert candidate(result, gpu.ranked[0]).reason == "illegal address"
    assert result.baseline is None


def test_the_search_goes_past_its_shortlist_for_anything_right(gpu):
    gpu.outcomes = {(spec, None): Outcome.WRONG for spec in (*gpu.library, *gpu.ranked[:-1])}
    assert search(gpu, effort=Effort.QUICK).spec == gpu.ranked[-1]

    gpu.outcomes[gpu.ranked[-1], 64] = Outcome.WRONG
    with pytest.raises(InfeasibleSpec, match=rf"{len(gpu.ranked) + 2} wrong \(.*as scripted"):
        search(gpu)


def test_a_problem_that_nothing_can_run_is_refused_with_the_reason(gpu):
    with pytest.raises(InfeasibleSpec, match="the families are"):
        search(gpu, families=("cutlass",))
    with pytest.raises(InvalidProblem, match="nothing to tune"):
        tune(gpu, TuneRequest(problem=PROBLEM.with_m(0)))


@pytest.mark.parametrize(
    ("lag", "noise", "stays"), [(0.01, 0.01, True), (0.01, 0.001, False), (0.03, 0.1, False)]
)
def test_an_incumbent_stays_unless_it_loses_by_more_than_the_noise(gpu, lag, noise, stays):
    incumbent = gpu.ranked[-1]
    gpu.times_us[incumbent] = (1 + lag) * gpu.times_us[gpu.ranked[0]]
    gpu.noise = noise
    assert (search(gpu, incumbent=incumbent).spec == incumbent) is stays


def test_an_incumbent_from_another_release_is_passed_over(gpu):
    assert search(gpu, incumbent=replace(gpu.ranked[1], version=999)).spec == gpu.ranked[0]


@pytest.mark.parametrize(("lag", "stays"), [(0.008, True), (0.012, False)])
def test_the_default_is_left_only_for_a_gain_that_will_last(gpu, lag, stays):
    gpu.times_us[DEFAULT_SPEC] = (1 + lag) * gpu.times_us[gpu.ranked[0]]
    gpu.noise = 0.001
    assert (search(gpu).spec == DEFAULT_SPEC) is stays


def test_a_tie_breaks_the_same_way_whoever_is_luckier(gpu):
    winners = set()
    for lucky in (*gpu.ranked[:2], HEURISTIC):
        gpu.times_us |= dict.fromkeys((*gpu.ranked[:2], HEURISTIC), gpu.best_us / 2)
        gpu.times_us[lucky] *= 0.999
        winners.add(search(gpu).spec)
    assert winners == {min(gpu.ranked[:2])}


@pytest.mark.parametrize(("lag", "overlapping_wins"), [(1.001, True), (1.01, False)])
def test_a_tie_goes_to_a_kernel_that_gains_from_overlap(gpu, lag, overlapping_wins):
    overlaps = Planner(PROBLEM, gpu.device_class).gains_from_overlap
    waiting = min(spec for spec in gpu.ranked[:7] if not overlaps(spec))
    overlapping = max(filter(overlaps, gpu.ranked[:7]))
    assert waiting < overlapping
    gpu.times_us |= {waiting: gpu.best_us / 2, overlapping: gpu.best_us / 2 * lag}
    assert search(gpu).spec == (overlapping if overlapping_wins else waiting)


@pytest.mark.parametrize("disturbances", [["heat"], ["heat", "heat"]])
def test_a_disturbed_race_is_run_again_and_marked_if_that_does_not_help(gpu, disturbances):
    gpu.disturbances = list(disturbances)
    result = search(gpu)
    assert sum(DEFAULT_SPEC in race and len(race) < 8 for race in gpu.races) == 2
    assert result.conditions.disturbance == "".join(disturbances[1:])


@pytest.mark.parametrize(
    ("m", "budget_s", "stops"),
    [(64, None, True), (128, None, False), (1024, None, False), (1024, 0, True)],
)
def test_a_heavy_final_outlasts_the_burst_unless_the_budget_is_spent(m, budget_s, stops):
    gpu = ScriptedGpu(PROBLEM.with_m(m))
    tune(gpu, TuneRequest(problem=PROBLEM.with_m(m), budget_s=budget_s))
    assert gpu.criterion.satisfied([1.0] * 15, elapsed_s=0.1) is stops
    assert gpu.criterion.satisfied([1.0] * 15, elapsed_s=0.5)


@pytest.mark.parametrize(
    ("m", "dtype", "is_heavy"), [(64, "bf16", True), (48, "bf16", False), (64, "w4a16", False)]
)
def test_a_layer_that_keeps_memory_busy_is_heavy_from_fewer_rows(m, dtype, is_heavy):
    problem = Problem(m, 28672, 4096, dtype)
    gpu = ScriptedGpu(problem)
    tune(gpu, TuneRequest(problem=problem))
    assert gpu.criterion.satisfied([1.0] * 15, elapsed_s=0.1) is not is_heavy


@pytest.mark.parametrize(("m", "wins"), [(64, True), (1024, False)])
def test_a_heavy_kernel_that_loses_to_the_default_in_a_burst_does_not_win(m, wins):
    gpu = ScriptedGpu(PROBLEM.with_m(m))
    fastest = gpu.ranked[0]
    gpu.times_us[fastest] *= 0.98
    gpu.rested_us[fastest] = 1.03 * gpu.times_us[DEFAULT_SPEC]
    result = tune(gpu, TuneRequest(problem=PROBLEM.with_m(m)))
    assert (result.spec == fastest) is wins
    if not wins:
        assert result.spec != DEFAULT_SPEC
        assert result.runners_up[-1].spec == fastest
        assert result.runners_up[-1].reason.startswith("3.0% slower than the baseline")


@pytest.mark.parametrize(("lag", "wins"), [(0.007, True), (0.013, False)])
def test_a_lag_of_under_a_percent_in_a_burst_is_excused(lag, wins):
    gpu = ScriptedGpu(PROBLEM.with_m(1024))
    fastest = gpu.ranked[0]
    gpu.times_us[fastest] *= 0.98
    gpu.rested_us[fastest] = (1 + lag) * gpu.times_us[DEFAULT_SPEC]
    assert (tune(gpu, TuneRequest(problem=PROBLEM.with_m(1024))).spec == fastest) is wins


def test_no_budget_at_all_still_gives_a_verified_winner(gpu):
    result = search(gpu, budget_s=0)
    assert tried(gpu) == [DEFAULT_SPEC, gpu.ranked[0]]
    assert candidate(result, HEURISTIC).reason == "out of time"


def test_anticipating_compiles_all_of_the_first_heat(gpu):
    anticipate(gpu, [TuneRequest(problem=PROBLEM), TuneRequest(problem=PROBLEM.with_m(0))])
    anticipated = set(gpu.compiled)
    search(gpu)
    assert anticipated >= set(gpu.races[0]) - set(gpu.library)


@pytest.mark.parametrize("m", [1, 3, 16, 17, 100, 2001, 4096])
def test_checkpoints_hold_both_ends_and_an_odd_m(m):
    served, points = served_range(m), checkpoints(m)
    assert (points[0], points[-1]) == (served[0], served[-1])
    assert any(point % 2 for point in points)

from dataclasses import replace

import pytest

from gemmtune_kernels.backends.cublaslt.backend import DEFAULT_SPEC
from gemmtune_kernels.bundle.entries import Choice, RankedSpec, choose_entries
from gemmtune_kernels.planning.context import Context, Limits
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_kernels.values.errors import InfeasibleSpec

H100 = CATALOGUE["h100"]


def layer(m):
    return Problem(m, 1024, 4096)


def specs(problem, family):
    return [spec for spec, _ in Context(H100, problem).candidates(Limits(families=(family,)))]


def choice(m, family="portable"):
    return Choice(layer(m), [RankedSpec(specs(layer(m), family)[0])])


def test_ranges_cover_every_m_up_to_the_last_bucket():
    choices = [*map(choice, (2001, 13, 1, 16, 256)), Choice(layer(0), [])]
    ranges = [(e.m_range[0], e.m_range[-1]) for e in choose_entries(H100, choices)]
    assert ranges == [(1, 1), (2, 15), (16, 16), (17, 256), (257, 2048)]


def test_a_range_goes_on_where_only_the_padding_of_shared_memory_differs():
    wide = Problem(64, 16384, 4096)
    spec = next(s for s in specs(wide, "hopper_small") if dict(s.params)["tile_m"] == 32)
    first, last = (Context(H100, wide.with_m(m)).plan(spec) for m in (1, 64))
    assert first.shared_bytes != last.shared_bytes
    (entry,) = choose_entries(H100, [Choice(wide, [RankedSpec(spec)])])
    assert entry.m_range == range(1, 65)


def test_the_workspace_suits_the_end_of_the_range():
    split = next(spec for spec in specs(layer(129), "portable") if spec.split_k > 1)
    (entry,) = choose_entries(H100, [Choice(layer(129), [RankedSpec(split)])])
    assert entry.spec == Context(H100, layer(192)).adopt(split)


def test_a_cublaslt_winner_gives_way_to_the_best_kernel_that_this_release_has():
    own = specs(layer(64), "portable")[0]
    ranked = [(DEFAULT_SPEC, 10.0), (replace(own, version=99), 10.5), (own, 11.0)]
    (entry,) = choose_entries(H100, [Choice(layer(64), [*map(RankedSpec._make, ranked)])])
    assert (entry.spec, entry.replaced) == (own, DEFAULT_SPEC)
    assert entry.cost_ratio == pytest.approx(1.1)


def test_without_a_runner_up_the_estimate_stands_in_at_an_unknown_cost():
    (entry,) = choose_entries(H100, [Choice(layer(512), [RankedSpec(DEFAULT_SPEC, 10.0)])])
    assert entry.spec.family != "cublaslt"
    assert (entry.replaced, entry.cost_ratio) == (DEFAULT_SPEC, None)


def test_a_problem_that_only_cublaslt_runs_is_refused_by_name():
    with pytest.raises(InfeasibleSpec, match=r"only our own kernels.*8x64x64 fp32"):
        choose_entries(H100, [Choice(Problem(8, 64, 64, "fp32"), [RankedSpec(DEFAULT_SPEC)])])

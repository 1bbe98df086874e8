from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemmtune_kernels.backends.cublaslt import backend as cublaslt
from gemmtune_kernels.backends.families import all_kernels, kernel_of
from gemmtune_kernels.backends.families.kernel import Setting
from gemmtune_kernels.planning.context import Context, Limits
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.errors import InfeasibleSpec, InvalidProblem
from gemmtune_kernels.values.layout import MatrixLayout, Operation, Order
from gemmtune_kernels.values.plan import Grid
from gemmtune_kernels.values.rounding import ceil_div

X = MatrixLayout(Element.BF16, Order.ROW, 16, 512)
W = MatrixLayout(Element.BF16, Order.COL, 512, 256)
Y = MatrixLayout(Element.BF16, Order.ROW, 16, 256)
FP8 = {"a": replace(X, element=Element.E4M3), "b": replace(W, element=Element.E4M3)}


def init(operation=None, a=X, u=None, b=W, v=None, c=None, d=Y):
    return Context("h100").init(operation or Operation(), a, u, b, v, c, d)


def scales(rows, cols):
    return MatrixLayout(Element.FP32, Order.COL, rows, cols)


def test_init_finds_the_problem():
    assert init() == Problem(16, 256, 512)
    assert init(a=MatrixLayout("bfloat16", "row", 16, 512)) == init()
    assert init(a=replace(X, ld=514)).a_alignment == 4
    assert init(Operation(beta=1), c=replace(Y, address=2)).d_alignment == 2
    assert not init(c=Y).reads_c
    assert init(**FP8, u=scales(16, 4), v=scales(4, 2)) == Problem(16, 256, 512, "fp8")


def test_init_tells_groups_from_batches():
    a, b, d = (replace(layout, num=4) for layout in (X, W, Y))
    assert init(a=a, b=b, d=d).batch == 4
    a, d = replace(a, offsets=64, indices=128), replace(d, offsets=64)
    expected = Problem(16, 256, 512, groups=4, a_striding="indexed", b_striding="table")
    assert init(a=a, b=replace(b, ld=0), d=d) == expected


@pytest.mark.parametrize(
    ("operands", "cause"),
    [
        ({"b": replace(W, rows=500)}, "k differs"),
        ({"d": replace(Y, cols=255)}, "D must be 16×256"),
        ({"a": replace(X, ld=100)}, "A's stride"),
        ({"b": replace(W, num=2)}, "B has 2"),
        ({"b": replace(W, element=Element.FP16)}, "takes fp16 activations"),
        ({"operation": Operation(beta=0.5)}, "no C"),
        ({"operation": Operation(beta=1), "c": replace(Y, order=Order.COL)}, "as D is"),
        ({"a": replace(X, indices=64)}, "offsets"),
        ({"d": replace(Y, offsets=64)}, "same offsets"),
        ({"a": replace(X, offsets=64), "d": replace(Y, offsets=64, ld=0)}, "pointer tables"),
        ({"v": scales(4, 2)}, "bf16 weights have none"),
        (FP8 | {"v": scales(2, 4)}, "must be 4×2"),
    ],
)
def test_init_names_what_disagrees(operands, cause):
    with pytest.raises(InvalidProblem, match=cause):
        init(**operands)


def test_a_context_needs_a_problem():
    with pytest.raises(InvalidProblem, match="call init"):
        Context("h100").filter()


def test_a_transposed_kernel_sees_the_weights_first():
    context = Context("h100", Problem(16, 256, 512, "w4a16"))
    descs = {kernel.transposed: context.get_desc(kernel) for kernel in context.filter().feasible}
    seen = descs[True]
    assert (seen.m, seen.n, seen.batch_dim) == (256, 16, 1)
    assert (seen.a.element, seen.a.order, seen.d.order) == (Element.U4, Order.ROW, Order.COL)
    assert seen.transposed == descs[False] == context.desc


def test_filter_accounts_for_every_kernel():
    feasible, dropped = Context("a100", Problem(16, 256, 510)).filter()
    assert sorted(map(str, [*feasible, *dropped])) == sorted(map(str, all_kernels()))
    assert {kernel.family for kernel in feasible} == {"portable"}
    for cause in ("sm_90", "aligned to 16 bytes", "suits 16 rows badly"):
        assert any(cause in reason for reason in dropped.values())


def test_populate_splits_k_only_where_sms_are_short_of_work():
    def splits(n):
        estimates = Context("h100", Problem(16, n, 4096)).candidates(Limits(("hopper_small",)))
        return {estimate.spec.split_k for estimate in estimates}

    assert max(splits(1024)) == 8
    assert splits(1 << 20) == {1}


def test_populate_keeps_within_the_workspace_limit():
    context = Context("a100", Problem(64, 1024, 8192))
    assert any(each.spec.workspace_bytes for each in context.candidates())
    frugal = context.candidates(Limits(workspace_bytes=0))
    assert {each.spec.workspace_bytes for each in frugal} == {0}


def test_swizzle_levels_collapse_at_the_problems_width():
    context = Context("h100", Problem(1024, 4096, 4096))
    spec = next(spec for spec, _ in context.candidates() if kernel_of(spec).tile_m == 256)
    assert [each.swizzle for each in context.swizzle(spec, [0, 4, 1, 2])] == [0, 2, 1]


@settings(max_examples=25)
@given(
    st.sampled_from(list(CATALOGUE.values())),
    st.integers(1, 5000),
    st.sampled_from([576, 2112, 2880, 50257]),
    st.sampled_from([128, 896, 14336]),
    st.sampled_from(["bf16", "w4a16", "fp8"]),
    st.sampled_from([0, 0, 128]),
)
def test_every_layer_has_candidates_that_fit_the_card(device, m, n, k, dtype, groups):
    a_dtype = None if device.has_wgmma else "bf16"
    context = Context(device, Problem(m, n, k, dtype, a_dtype=a_dtype, groups=groups))
    candidates = context.candidates()
    assert candidates
    for spec, time_us in candidates:
        plan = context.plan(spec)
        assert context.adopt(spec) == spec
        assert plan.shared_bytes <= device.shared_bytes_per_block
        assert plan.grid.blocks(m) % plan.cluster == 0
        assert time_us > context.roofline_us()


@given(st.lists(st.integers(0, 300), min_size=1, max_size=20), st.sampled_from([8, 48, 128]))
def test_a_grouped_grid_covers_any_routing(rows, tile_m):
    needed = sum(ceil_div(count, tile_m) for count in rows)
    assert needed <= Grid(tile_m, 1, groups=len(rows)).token_tiles(sum(rows)) <= sum(rows)


@pytest.mark.parametrize(
    "change",
    [
        {"family": "other"},
        {"version": 99},
        {"params": (("tile_m", 7),)},
        {"split_k": 1000},
        {"stages": 99},
        {"swizzle": -1},
    ],
)
def test_a_spec_that_this_release_would_not_make_is_refused(change):
    context = Context("h100", Problem(16, 4096, 4096))
    with pytest.raises(InfeasibleSpec):
        context.adopt(replace(context.candidates()[0].spec, **change))


def test_a_spec_from_another_m_gets_this_ms_workspace():
    small, large = (Context("a100", Problem(m, 1024, 8192)) for m in (64, 256))
    spec = next(spec for spec, _ in small.candidates() if spec.workspace_bytes)
    assert large.adopt(spec).workspace_bytes > spec.workspace_bytes


@pytest.mark.parametrize("device", ["h100", "a100"])
@pytest.mark.parametrize("dtype", ["bf16", "w4a16"])
def test_batch_invariance_allows_one_order_at_every_m(device, dtype):
    orders = set()
    for m in (1, 16, 200, 4096):
        context = Context(device, Problem(m, 4096, 4096, dtype, batch_invariant=True))
        for spec in [context.estimate(), *(each.spec for each in context.candidates())]:
            orders.add(kernel_of(spec).reduction_order(Setting(spec.split_k, spec.stages)))
            assert not dict(spec.params).get("scales_sums"), "it rounds otherwise than the rest"
        with pytest.raises(InfeasibleSpec, match="cublaslt cannot run"):
            context.adopt(cublaslt.DEFAULT_SPEC)
    assert orders == {"wgmma" if device == "h100" else "mma"}


def test_only_cublas_is_guessed_for_fp32():
    context = Context("h100", Problem(7, 128, 256, "fp32"))
    assert context.estimate() == cublaslt.DEFAULT_SPEC
    with pytest.raises(InfeasibleSpec, match="no kernel can run"):
        context.estimate(Limits(families=("portable",)))


def test_the_closest_variant_explains_why_nothing_runs():
    with pytest.raises(InfeasibleSpec, match=r"hopper_small: it needs .* aligned"):
        Context("h100", Problem(16, 512, 72, "fp8")).estimate()


def test_fp8_activations_need_fp8_units():
    with pytest.raises(InfeasibleSpec, match="no FP8 units"):
        Context("a100", Problem(16, 256, 512, "fp8")).estimate()

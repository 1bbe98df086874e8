"""Weights whose groups' columns lie scattered, as GPTQ's `desc_act` leaves them."""

import pytest

import gemmtune
from gemmtune import Int4Weight, InvalidProblem, W8A16Weight
from tests.client.tensors import (
    assert_close,
    frozen_client,
    moved,
    product,
    random,
    reordered,
    torch,
    weights,
)

N, K, GROUP_SIZE = 48, 204, 64


def checkpoint(*experts, largest_code=15, seed=0):
    """Codes, scales, zeros and g_idx on the host."""
    options = {"generator": torch.Generator().manual_seed(seed), "device": "cpu"}
    codes, zeros = (torch.randint(largest_code + 1, (*experts, N, k), **options) for k in (K, 4))
    scales = (torch.rand(zeros.shape, **options) / largest_code / 4).bfloat16()
    return codes, scales, zeros, torch.rand(*experts, K, **options).argsort() // GROUP_SIZE


def loaded(codes, scales, zeros, g_idx, kind=Int4Weight):
    return kind.from_codes(codes, scales, zeros, group_size=GROUP_SIZE, g_idx=g_idx)


def meaning(codes, scales, zeros, g_idx):
    groups = g_idx[..., None, :].expand_as(codes)
    return (codes - zeros.gather(-1, groups)) * scales.float().gather(-1, groups)


@pytest.mark.parametrize("kind", [Int4Weight, W8A16Weight])
def test_each_column_has_the_group_that_g_idx_names(device, kind, tmp_path):
    tensors = checkpoint(largest_code=kind.format.largest_code)
    loaded(*tensors, kind).save(tmp_path / "weight")
    w = kind.load(tmp_path / "weight", like=tensors[0])
    assert torch.equal(w.dequantise(), meaning(*tensors))
    assert torch.equal(w.shard(rows=(8, 24)).dequantise(), meaning(*tensors)[8:24])

    layer = frozen_client().prepare(moved(w, device))
    for x in (random(1, K), random(2, 9, K), random(5, K + 3)[:, 1 : K + 1]):
        assert_close(layer(x), product(x, meaning(*tensors).to(device)), tolerance=2**-6)


def test_each_expert_has_its_own_order(device):
    tensors, x = checkpoint(5), random(7, K)
    w, offsets = (
        moved(loaded(*tensors), device),
        torch.tensor([0, 2, 2, 3, 7, 9], dtype=torch.int32),
    )
    indices, experts = torch.tensor([6, 0, 0, 3, 1, 2, 5, 4, 6]).int(), [0, 0, 2, 3, 3, 3, 3, 4, 4]
    expected = product(x[indices, None], meaning(*tensors).to(device)[experts])[:, 0]
    assert_close(frozen_client().grouped_linear(x, w, offsets, indices=indices), expected)
    assert_close(frozen_client().grouped_linear(x[indices], w, offsets), expected)


@pytest.mark.parametrize("experts", [(), (3,)])
def test_the_gate_before_can_give_its_outputs_in_order(device, experts):
    gate_up = reordered(weights(*experts, 2 * 128, 256)).as_gate_up("interleaved")
    gate_up = gate_up.with_bias(random(*experts, 2 * 128))
    down, x, client = reordered(weights(*experts, N, 128)), random(5, 256), frozen_client()

    def feed_forward(gate_up, down):
        if not experts:
            return client.linear(client.linear(x, gate_up, epilogue="gated_silu"), down)
        topk_ids = torch.arange(10, dtype=torch.int32).view(5, 2) % 3
        return client.prepare_experts(gate_up, down)(x, topk_ids, torch.ones(5, 2))

    folded = gemmtune.fold_column_order(gate_up, down)
    assert folded[1].column_order is None
    assert torch.equal(feed_forward(*folded), feed_forward(gate_up, down))
    assert not torch.equal(feed_forward(gate_up, folded[1]), feed_forward(gate_up, down))
    assert gemmtune.fold_column_order(*folded) == folded


def test_a_compiled_graph_keeps_the_order(device):
    w, x = reordered(weights(N, 256)), random(3, 256)
    layer = frozen_client().prepare(w)
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), product(x, w))


def test_columns_that_are_in_order_need_no_further_launch():
    *tensors, g_idx = checkpoint()
    assert loaded(*tensors, g_idx.sort().values).column_order is None


def test_an_expert_in_plain_order_stacks_with_others():
    experts = [loaded(*checkpoint()[:3], None), loaded(*checkpoint(seed=1))]
    expected = torch.stack([expert.dequantise() for expert in experts])
    assert torch.equal(Int4Weight.stack(experts).dequantise(), expected)


REFUSALS = {
    "must put 64 columns in each group": lambda: loaded(*checkpoint()[:3], torch.arange(K) % 4),
    r"g_idx must be integers \[204\]": lambda: loaded(*checkpoint()[:3], torch.arange(K - 1)),
    "cannot be sharded": lambda: loaded(*checkpoint()).shard(columns=(0, 128)),
    "in the same order": lambda: gemmtune.interleave_gate_up(
        loaded(*checkpoint()), loaded(*checkpoint(seed=1))
    ),
    "cannot be in a table": lambda: gemmtune.WeightTable([loaded(*checkpoint())]),
    "w4a8 cannot": lambda: gemmtune.W4A8Weight.from_w4a16(reordered(weights(N, 256))),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_cause(fake_gpu, message):
    with pytest.raises(InvalidProblem, match=message):
        REFUSALS[message]()

"""Which launches a call makes, and that none reads what the one before may still be writing."""

from dataclasses import replace

import pytest

from tests.client.tensors import fp8, frozen_client, int4, random, torch, weights

N, K = 128, 256


def in_activation_order(*shape):
    *experts, _, k = shape
    return replace(int4(weights(*shape)), column_order=torch.rand(*experts, k).argsort().int())


WEIGHTS = {
    "bf16": weights,
    "fp8": lambda *shape: fp8(weights(*shape)),
    "reordered": in_activation_order,
}


@pytest.mark.parametrize(
    ("kind", "pdl", "starts"),
    [
        ("bf16", None, "GEMM sets up"),
        ("bf16", True, "GEMM early"),
        ("bf16", False, "GEMM"),
        ("fp8", None, "quantise early, GEMM with its routing"),
        ("fp8", False, "quantise, GEMM with its routing"),
        ("reordered", None, "reorder, GEMM with its routing"),
        ("reordered", True, "reorder early, GEMM with its routing"),
    ],
)
def test_a_linear_layer(fake_gpu, kind, pdl, starts):
    options = {} if pdl is None else {"pdl": pdl}
    frozen_client().prepare(WEIGHTS[kind](N, K), **options)(random(4, K))
    assert ", ".join(fake_gpu.starts) == starts


SETTLED, SORTING = "GEMM with its routing", "sorting GEMM with its routing"


@pytest.mark.parametrize(
    ("kind", "tokens", "can_sort", "pdl", "starts"),
    [
        ("bf16", 16, True, None, ["sorting GEMM sets up", SORTING]),
        ("bf16", 16, True, False, ["sorting GEMM", SORTING]),
        ("bf16", 16, False, None, ["route early", "GEMM early", "GEMM early"]),
        ("bf16", 17, True, False, ["route", "GEMM early", SETTLED]),
        ("fp8", 16, True, False, ["quantise", "sorting GEMM early", "quantise early", SORTING]),
        ("fp8", 17, True, False, ["route", "quantise early", SETTLED, "quantise early", SETTLED]),
        (
            "reordered",
            3,
            True,
            False,
            ["route", "reorder early", SETTLED, "reorder early", SORTING],
        ),
    ],
)
def test_an_expert_layer(fake_gpu, kind, tokens, can_sort, pdl, starts):
    fake_gpu.can_sort = can_sort
    gate_up, down = WEIGHTS[kind](4, 2 * N, K), WEIGHTS[kind](4, K, N)
    experts = frozen_client().prepare_experts(gate_up, down, layout="concatenated", pdl=pdl)
    experts(random(tokens, K), torch.randint(4, (tokens, 2)), torch.ones(tokens, 2))
    assert fake_gpu.starts == [*starts, "weighted early"]


@pytest.mark.parametrize("pdl", [None, True])
@pytest.mark.parametrize(
    ("kind", "starts"), [("bf16", ["GEMM"]), ("fp8", ["quantise early", SETTLED])]
)
def test_a_gemm_that_loses_by_overlap_starts_early_only_behind_its_prologue(
    fake_gpu, kind, pdl, starts
):
    fake_gpu.gains_from_overlap = False
    frozen_client().prepare(WEIGHTS[kind](N, K), pdl=pdl)(random(4, K))
    assert fake_gpu.starts == starts


def test_a_down_projection_that_loses_by_overlap_waits_for_its_gate(fake_gpu):
    fake_gpu.gains_from_overlap = False
    gate_up, down = weights(4, 2 * N, K), weights(4, K, N)
    experts = frozen_client().prepare_experts(gate_up, down, layout="concatenated")
    experts(random(17, K), torch.randint(4, (17, 2)), torch.ones(17, 2))
    assert fake_gpu.starts == ["route early", "GEMM early", "GEMM", "weighted early"]


def test_the_choices_are_sorted_even_if_the_gate_has_no_outputs(fake_gpu):
    gate_up, down, bias = weights(4, 0, K), torch.empty(4, K, 0).bfloat16(), random(4, K)
    experts = frozen_client().prepare_experts(gate_up, down, layout="concatenated", down_bias=bias)
    y = experts(random(2, K), torch.tensor([[3], [1]]), torch.ones(2, 1))
    assert fake_gpu.starts[0] == "route"
    assert torch.equal(y, bias[[3, 1]])

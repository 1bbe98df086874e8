"""FP8 and int8 weights whose k is no multiple of 16 are padded, and keep their 8-bit tokens."""

from functools import partial

import pytest

import gemmtune
from gemmtune import Fp8Weight, Int8Weight, InvalidProblem, QuantisedWeight
from gemmtune_kernels.dispatch.preparation import problem_of
from gemmtune_kernels.values.dtypes import Element
from tests.client.tensors import (
    OWN,
    assert_close,
    exact,
    fp8,
    frozen_client,
    moved,
    on_host,
    product,
    torch,
    weights,
)

TunedLinear = pytest.importorskip("gemmtune.torch").TunedLinear

N, K, PADDED_K = 64, 1368, 1376
FORMATS = {
    "fp8 block": fp8,
    "fp8 channel": partial(fp8, scaling="channel"),
    "int8": partial(on_host, Int8Weight.quantise),
}
each_format = pytest.mark.parametrize("quantise", FORMATS.values(), ids=FORMATS)


def exact_tokens(m, k):
    """Every quantiser keeps these, so the last column's share of the product shows."""
    return (torch.randint(2, (m, k)) * 2 - 1).bfloat16()


def assert_right(y, x, w):
    assert_close(y, product(x, w), tolerance=2**-6)


@each_format
@pytest.mark.parametrize(("m", "k"), [(3, K), (200, K), (3, 1001)])
def test_a_layer_quantises_its_tokens_and_launches_the_padded_k(device, quantise, m, k):
    w, x = quantise(weights(N, k)), exact_tokens(m, k)
    layer = frozen_client(OWN).prepare(w)
    problem = problem_of(layer, Element.BF16)
    assert (w.k, problem.k, problem.a_dtype) == (k, k + -k % 16, w.format.element)
    assert_right(layer(x), x, w)


@pytest.mark.parametrize("k", [K, 1001])
def test_16_bit_tokens_meet_the_true_k_in_aligned_rows(device, k):
    w, x = fp8(weights(N, k), scaling="channel", activations="unquantised"), exact_tokens(3, k)
    layer = frozen_client(OWN).prepare(w)
    problem = problem_of(layer, Element.BF16)
    assert (problem.k, problem.a_dtype, problem.b_alignment) == (k, "bf16", 16)
    assert_right(layer(x), x, w)


@pytest.mark.parametrize("n", [1, N])
@pytest.mark.parametrize("in_table", [False, True])
def test_experts(device, n, in_table):
    parts, x = [fp8(weights(n, K), scaling="channel") for _ in range(2)], exact_tokens(5, K)
    w = gemmtune.WeightTable(parts) if in_table else on_host(lambda *e: Fp8Weight.stack(e), *parts)
    y = frozen_client(OWN).grouped_linear(x, w, torch.tensor([0, 2, 5], dtype=torch.int32))
    assert_right(y[:2], x[:2], parts[0])
    assert_right(y[2:], x[2:], parts[1])


def test_bare_arrays_are_padded_by_prepare_and_run_unpadded_without_it(fake_gpu):
    w, x, client = fp8(weights(N, K)), exact_tokens(3, K), frozen_client(OWN)
    bare = Fp8Weight(w.data[:, :K].contiguous(), w.scales, "block", "dynamic")
    assert_right(client.prepare(bare)(x), x, w)
    assert_right(client.linear(x, bare), x, w)
    launched = [(each.problem.k, each.problem.a_dtype) for each in fake_gpu.launches]
    assert launched == [(PADDED_K, "e4m3"), (K, "bf16")]


def test_warming_up_the_padded_key_is_enough_for_a_capture(fake_gpu):
    w, x, client = fp8(weights(N, K)), exact_tokens(3, K), frozen_client(OWN)
    client.warmup([gemmtune.Problem(3, N, PADDED_K, "fp8")])
    fake_gpu.capturing = True
    assert_right(client.linear(x, w), x, w)


def test_a_compiled_layer_keeps_its_padding(fake_gpu):
    w, x = fp8(weights(N, K)), exact_tokens(3, K)
    layer = torch.compile(frozen_client(OWN).prepare(w), backend="aot_eager", fullgraph=True)
    assert_right(layer(x), x, w)
    assert [each.problem.k for each in fake_gpu.launches] == [PADDED_K]


def test_tokens_of_the_padded_k_are_refused(fake_gpu):
    with pytest.raises(InvalidProblem, match=r"w is \[64, 1368\]: their last sizes, k, differ"):
        frozen_client().linear(exact_tokens(3, PADDED_K), fp8(weights(N, K)))


@each_format
def test_all_that_is_done_to_a_weight_keeps_its_true_k(quantise, tmp_path):
    w = quantise(weights(N, K))
    values = exact(w)
    assert values.shape == (N, K) and not w.data[:, K:].any()
    w.save(tmp_path / "w.npz")
    for same in (moved(w, "cpu"), QuantisedWeight.load(tmp_path / "w.npz", like=values)):
        assert torch.equal(exact(same), values)
    for start, stop in ((0, 128), (128, K)):
        shard = w.shard(columns=(start, stop))
        assert torch.equal(exact(shard), values[:, start:stop])
        assert shard.data.shape[1] % 16 == 0
    assert torch.equal(exact(gemmtune.interleave_gate_up(w, w))[:8], values[:8])


def test_a_checkpoints_weight_is_padded():
    w = fp8(weights(N, K), scaling="channel")
    loaded = gemmtune.from_fp8(w.data[:, :K], w.scales, activations="dynamic")
    assert torch.equal(loaded.data, w.data) and loaded.header() == w.header()


@pytest.mark.parametrize("padding", [-1, 16, PADDED_K])
def test_a_header_with_an_impossible_padding_is_refused(padding):
    w = fp8(weights(N, K), scaling="channel")
    with pytest.raises(InvalidProblem, match=f"rows of 1376 cannot end in {padding} of it"):
        QuantisedWeight.restore((*w.header()[:-1], padding), w.state())


def test_padded_and_bare_weights_may_be_joined():
    w = fp8(weights(N, K), scaling="channel")
    bare = Fp8Weight(w.data[:, :K], w.scales, "channel", "dynamic")
    for join in (gemmtune.interleave_gate_up, lambda *parts: Fp8Weight.stack(parts)):
        for parts in ((w, bare), (bare, w), (bare, bare)):
            assert torch.equal(join(*parts).data, join(w, w).data)


@pytest.mark.parametrize("k", [K, PADDED_K])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn])
def test_a_layer_that_was_built_on_the_meta_device_loads_its_weight(k, dtype):
    w, client = fp8(weights(N, k), scaling="channel"), frozen_client()
    shapes = torch.empty(N, k, dtype=dtype, device="meta"), w.scales.to("meta")
    layer = TunedLinear(client, Fp8Weight(*shapes, "channel", "dynamic")).to_empty(device="cpu")
    layer.load_state_dict(TunedLinear(client, w).state_dict())
    assert torch.equal(exact(layer.current_weight()), exact(w))

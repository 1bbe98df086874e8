"""Prepared layers, and what any call must get right: layouts, overlaps, schemes, scratch memory."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gemmtune
from gemmtune import InvalidProblem, Problem
from gemmtune_kernels.runtime import arrays, devices
from tests.client.tensors import (
    OWN,
    assert_close,
    exact,
    fp8,
    frozen_client,
    int4,
    interleaved,
    on_host,
    product,
    random,
    reordered,
    torch,
    weights,
)

N, K = 256, 512


def static_fp8(matrix, scaling, input_scale=2**-6):
    w = fp8(matrix, scaling=scaling)
    return replace(w, activations="static", input_scale=torch.full((1,), input_scale))


FORMATS = {
    "bf16": lambda w: w,
    "w4a16": int4,
    "fp8 block": fp8,
    "fp8 channel": partial(fp8, scaling="channel"),
    "fp8 tensor": partial(fp8, scaling="tensor"),
    "fp8 static": partial(static_fp8, scaling="tensor"),
    "fp8 ue8m0": lambda w: replace(fp8(w), activations="dynamic_ue8m0"),
    "fp8 weight-only": lambda w: replace(fp8(w, scaling="tensor"), activations="unquantised"),
    "w4a16 in activation order": reordered,
    "w4a8": partial(on_host, gemmtune.W4A8Weight.quantise),
    "w8a16": partial(on_host, gemmtune.W8A16Weight.quantise),
    "int8": partial(on_host, gemmtune.Int8Weight.quantise),
    "nvfp4": partial(on_host, gemmtune.Nvfp4Weight.quantise),
    "mxfp4": partial(on_host, gemmtune.Mxfp4Weight.quantise),
}
each_format = pytest.mark.parametrize("quantise", FORMATS.values(), ids=FORMATS)


@pytest.fixture
def client(device):
    return frozen_client()


def relative_error(y, expected):
    return float((y.double() - expected).norm() / expected.norm())


@each_format
def test_a_prepared_layer_gives_what_linear_gives(client, quantise):
    w, bias = quantise(weights(N, K)), random(N)
    layer = client.prepare(w, bias, "gelu")
    for x in (random(1, K), random(3, 7, K)):
        y = client.linear(x, w, bias, epilogue="gelu")
        assert relative_error(y, torch.nn.functional.gelu(product(x, w) + bias)) < 0.05
        assert torch.equal(layer(x), y)
        assert torch.equal(layer(x, out=torch.empty_like(y)), y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda w: (w, random(N + 1)), r"bias must be \[256\]"),
        (lambda w: (w[0],), r"w must be \[n, k\]"),
        (lambda w: (w, None, "relu"), "epilogue must be"),
        (lambda w: (w, None, "gated_silu"), "gate_up='concatenated'"),
        (lambda w: (w, None, "gated_silu", "stacked"), "unknown gate_up 'stacked'"),
        (lambda w: (w, None, None, "concatenated"), "needs epilogue='gated_silu'"),
        (lambda w: (interleaved(w, w),), "needs epilogue='gated_silu'"),
        (lambda w: (interleaved(w, w), None, "gated_silu", "concatenated"), "are interleaved, not"),
        (lambda w: (w[:24], None, "gated_silu", "concatenated"), "do not divide into gate and up"),
    ],
)
def test_a_bad_layer_is_refused_when_it_is_prepared(fake_gpu, arguments, message):
    with pytest.raises(InvalidProblem, match=message):
        frozen_client().prepare(*arguments(weights(N, K)))


def test_an_fp8_layer_may_name_fp16_as_its_output(fake_gpu):
    client, x, w = frozen_client(), random(4, K, dtype=torch.half), fp8(weights(N, K))
    assert torch.equal(client.prepare(w, out_dtype="fp16")(x), client.linear(x, w))


def test_a_layer_keeps_its_memory_and_needs_no_client(fake_gpu):
    w, x = torch.nn.Parameter(weights(N, K)), random(4, K)
    expected, layer = product(x, w.detach()), frozen_client().prepare(w)
    w.data = torch.zeros_like(w)  # As `Module.to` does.
    gc.collect()
    assert_close(layer(x), expected)


@pytest.mark.parametrize("in_table", [False, True], ids=["alone", "table"])
@pytest.mark.parametrize("quantised", [False, True], ids=["dense", "fp8"])
def test_a_weight_keeps_the_memory_of_its_parameter(fake_gpu, quantised, in_table):
    w, x = weights(N, K), random(4, K)
    w = FORMATS["fp8 weight-only"](w) if quantised else gemmtune.DenseWeight(w)
    parameter, expected = torch.nn.Parameter(w.data, requires_grad=False), product(x, w)
    w = replace(w, data=parameter)
    layer = frozen_client().prepare(gemmtune.WeightTable([w]) if in_table else w)
    memory = weakref.ref(parameter.untyped_storage())
    parameter.data = torch.zeros_like(parameter)  # As `Module.to` does.
    assert memory() is not None
    offsets = torch.tensor([0, 4], dtype=torch.int32) if in_table else None
    assert_close(layer(x, offsets=offsets), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_a_copy_of_a_table_points_to_its_own_matrices(fake_gpu, duplicate):
    w, x, offsets = weights(N, K), random(4, K), torch.tensor([0, 4], dtype=torch.int32)
    bias = random(1, N)
    expected, twin = product(x, w) + bias, duplicate(gemmtune.WeightTable([w]).with_bias(bias))
    w.zero_()
    assert_close(frozen_client().grouped_linear(x, twin, offsets), expected)


def test_an_out_that_overlaps_a_matrix_of_a_table_is_refused(fake_gpu):
    client, x, matrices = frozen_client(), random(4, K), [weights(N, K), weights(N, K)]
    table, offsets = gemmtune.WeightTable(matrices), torch.tensor([0, 1, 4], dtype=torch.int32)
    with pytest.raises(InvalidProblem, match="out overlaps w,"):
        client.grouped_linear(x, table, offsets, out=matrices[1][8:12, :N])
    experts = client.prepare_experts(table, weights(2, K, N // 2), layout="concatenated")
    with pytest.raises(InvalidProblem, match="out overlaps gate_up,"):
        experts(x, torch.zeros(4, 1, dtype=torch.int32), torch.ones(4, 1), out=matrices[1][8:12])


def test_a_weight_that_no_kernel_can_read_is_copied_once(client):
    w, x = weights(N, 2 * K)[:, ::2], random(4, K)
    expected, layer = product(x, w), client.prepare(w, pdl=True)
    assert layer.parameters.w.data.is_contiguous()
    assert_close(layer(x), expected)


def test_a_layer_follows_a_storage_that_is_freed_and_allocated_again(fake_gpu):
    w, x = weights(N, K), random(4, K)
    layer, storage, size_bytes = frozen_client().prepare(w), w.untyped_storage(), w.nbytes
    layer(x)
    storage.resize_(0)  # As a sharded model does between its steps.
    with pytest.raises(InvalidProblem, match="w has no memory"):
        layer(x)
    storage.resize_(size_bytes)
    w.copy_(weights(N, K))
    assert_close(layer(x), product(x, w))


def test_a_copy_of_a_layer_reads_its_own_weight(fake_gpu):
    w, x = weights(N, K), random(4, K)
    expected, layer = product(x, w), frozen_client().prepare(w)
    out = layer(x)
    twin = copy.deepcopy(layer)
    w.zero_()
    assert_close(twin(x, out=out), expected)


@each_format
@pytest.mark.parametrize("m", [5, 300])
def test_concatenated_gate_and_up(client, quantise, m):
    x, w, bias = random(m, K), quantise(weights(N, K)), random(N)
    gate, up = (product(x, w) + bias).chunk(2, dim=1)
    y = client.prepare(w, bias, "gated_silu", "concatenated")(x)
    assert relative_error(y, torch.nn.functional.silu(gate) * up) < 0.05


def test_a_named_layout_survives_the_copying_of_an_argument(fake_gpu):
    linear = partial(frozen_client().linear, epilogue="gated_silu", gate_up="concatenated")
    x, w, bias = random(4, K), weights(N, K), random(N)
    assert torch.equal(linear(x, gemmtune.DenseWeight(w), bias.float()), linear(x, w, bias))


def test_a_concatenated_matrix_is_read_in_place_and_a_bare_one_is_refused(fake_gpu):
    client, x, w = frozen_client(), random(4, K), weights(N, K)
    with pytest.raises(InvalidProblem, match="gate_up='concatenated'"):
        client.linear(x, w, epilogue="gated_silu")
    with pytest.raises(InvalidProblem, match=r"give it to client\.prepare"):
        client.linear(x, int4(w), epilogue="gated_silu", gate_up="concatenated")
    client.linear(x, w, epilogue="gated_silu", gate_up="concatenated")
    client.prepare(w, epilogue="gated_silu", gate_up="concatenated")(x)
    problem = Problem(4, N, K, activation="gated_silu", gate_up="concatenated")
    launched = [(launch.problem, launch.operands.b.address) for launch in fake_gpu.launches]
    assert launched == [(problem, w.data_ptr())] * 2


@each_format
@pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])
@settings(
    max_examples=6,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    rows=st.sets(st.integers(0, 11), min_size=1, max_size=6),
    value=st.sampled_from([float("inf"), 1e6, float("nan"), -3e38, 0.0]),
    columns=st.sampled_from([slice(0, 1), slice(None)]),
)
def test_no_row_changes_another(client, quantise, grouped, rows, value, columns):
    torch.manual_seed(0)
    layer, x = client.prepare(quantise(weights(*[2] * grouped, 64, 128))), random(12, 128)
    offsets = torch.tensor([0, 5, 12], dtype=torch.int32) if grouped else None
    clean = layer(x, offsets=offsets)
    x[sorted(rows), columns] = value
    others = [row for row in range(12) if row not in rows]
    assert torch.equal(layer(x, offsets=offsets)[others], clean[others])


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("fp8 tensor", {"scaling": "channel"}),
        ("fp8 static", {"scaling": "tensor"}),
        ("fp8 ue8m0", {}),
        ("fp8 weight-only", {"scaling": "tensor", "a_dtype": "bf16"}),
    ],
)
def test_the_weight_decides_how_its_tokens_are_quantised(fake_gpu, name, fields):
    frozen_client().linear(random(4, K), FORMATS[name](weights(N, K)))
    assert fake_gpu.launches[0].problem == Problem(4, N, K, "fp8", **fields)


def test_a_weight_only_fp8_layer_is_as_exact_as_its_scheme(client):
    x, w = random(16, K), FORMATS["fp8 weight-only"](weights(N, K))
    assert relative_error(client.linear(x, w), product(x, w)) < 0.004


@pytest.mark.parametrize("families", [OWN, "cublaslt"], ids=["own", "cublaslt"])
@pytest.mark.parametrize("scaling", ["tensor", "channel", "block"])
def test_a_static_scale_is_the_one_that_tokens_get(device, families, scaling):
    if not devices.gpu_info(0).device_class.has_fp8:
        pytest.skip("needs FP8 units")
    client, x, w = frozen_client(families), random(16, K), static_fp8(weights(N, K), scaling, 2**-8)
    clipped = (x.float() * 2**8).clamp(-448, 448).to(torch.float8_e4m3fn).double() * 2**-8
    y = client.linear(x, w)
    assert_close(y, clipped @ exact(w).T, 2**-6)
    assert torch.equal(client.linear(gemmtune.quantise_activations(x, w), w), y)


@pytest.mark.parametrize("name", ["x", "w", "bias", "channel_scale", "c"])
def test_an_out_that_overlaps_an_input_is_refused(fake_gpu, name):
    client, memory = frozen_client(), random(N * K + 64)
    out = memory[8:][: 4 * N].view(4, N)
    inputs = {"x": random(4, K), "w": weights(N, K), "bias": random(N), "c": random(4, N)}
    inputs["channel_scale"] = torch.ones(N)
    client.linear(**inputs, beta=1.0, out=out)  # What is remembered of it must not hide the next.
    like, before = inputs[name], memory.clone()
    inputs[name] = memory[64:].view(like.dtype)[: like.numel()].view(like.shape)
    with pytest.raises(InvalidProblem, match=f"out overlaps {name},"):
        client.linear(**inputs, beta=1.0, out=out)
    assert torch.equal(memory, before)


def test_columns_of_one_array_may_be_input_and_output(client):
    x, out = random(16, K + N).split([K, N], dim=1)
    w = weights(N, K)
    assert_close(client.linear(x, w, out=out), product(x, w))


@pytest.mark.parametrize("name", ["scales", "input_scale", "token scales"])
def test_scales_on_another_gpu_are_refused(fake_gpu, monkeypatch, name):
    x, w = random(4, K), FORMATS["fp8 static"](weights(N, K))
    tokens = gemmtune.quantise_activations(x, w) if name == "token scales" else x
    astray, view = getattr(w, name, None), arrays.TORCH.view
    astray = tokens.scales if astray is None else astray
    elsewhere = staticmethod(lambda array: view(array)._replace(ordinal=int(array is astray)))
    monkeypatch.setattr(type(arrays.TORCH), "view", elsewhere)
    with pytest.raises(InvalidProblem, match="its scales are on GPU 1"):
        frozen_client().linear(tokens, w)


class Wrapper(torch.Tensor):
    """Like a DTensor or a quantised subclass, it has a shape and no memory."""

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


@pytest.mark.parametrize("name", ["x", "w", "bias", "out"])
def test_a_tensor_without_memory_is_refused_by_name(fake_gpu, name):
    client = frozen_client()
    arguments = {"x": random(4, K), "w": weights(N, K), "bias": random(N), "out": random(4, N)}
    client.linear(**arguments)
    like = arguments[name]
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, like.shape, dtype=like.dtype)
    with pytest.raises(InvalidProblem, match="Wrapper stands for other tensors"):
        client.linear(**arguments | {name: wrapper})
    like.untyped_storage().resize_(0)
    with pytest.raises(InvalidProblem, match=f"{name} has no memory"):
        client.linear(**arguments)
    assert len(fake_gpu.launches) == 1


def test_scratch_memory_is_the_callers_and_goes_with_the_call(fake_gpu):
    made = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if function is torch.Tensor.new_empty and result.dtype == torch.uint8:
                made.append((weakref.ref(result), result.data_ptr(), result.numel()))
            return result

    layer, x = frozen_client("portable").prepare(weights(128, 8192)), random(16, 8192)
    with Recorder():
        layer(x), layer(x)
    assert fake_gpu.launches[0].spec.split_k > 1
    assert [launch.workspace for launch in fake_gpu.launches] == [at for _, at, _ in made]
    assert [scratch() for scratch, _, _ in made] == [None, None]

from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from gemmtune import (
    Fp8Activations,
    Fp8Weight,
    Int8Weight,
    quantise_activations,
)
from gemmtune_kernels.dispatch.quantiser import Quantiser, token_scheme
from gemmtune_kernels.formats.fp8_activations import token_scales_shape
from gemmtune_kernels.runtime import devices
from gemmtune_kernels.runtime.arrays import framework_of, view_of
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import MatrixLayout
from gemmtune_kernels.values.rounding import round_up
from tests.emulator.libraries import emulator_only

each_scaling = pytest.mark.parametrize("scaling", ["tensor", "channel", "block"])


@pytest.fixture(autouse=True)
def needs_fp8(library):
    if not devices.gpu_info(0).device_class.has_fp8:
        pytest.skip("needs FP8 units")


def tokens(m, k, dtype=bfloat16):
    random = np.random.default_rng(0)
    rows, columns = np.indices((m, k))
    return (random.normal(size=(m, k)) * 2.0 ** (rows % 5 + columns / 1500 % 12 - 6)).astype(dtype)


def assert_quantised(library, quantised, x):
    x, (m, k) = x.astype(np.float32), x.shape
    scales = library.get(quantised.scales)
    if quantised.scaling == "block":
        largest = np.maximum.reduceat(abs(x), np.arange(0, k, 128), axis=1)
        largest, scales = (a.repeat(128, 1)[:, :k] for a in (largest, scales[:, :m].T))
    else:
        largest = abs(x).max(1, keepdims=True)
        scales = scales[:, None]
    np.testing.assert_allclose(scales, largest / 448, rtol=1e-6, atol=1e-30)
    found = library.get(quantised.data).view(float8_e4m3fn).astype(np.float32) * scales
    assert (abs(found - x) <= 1.001 * np.maximum(abs(x) / 16, scales / 1024)).all()


@each_scaling
@pytest.mark.parametrize(
    ("m", "k", "dtype"),
    [(1, 4096, bfloat16), (5, 208, np.float16), (2, 16528, bfloat16), (1030, 16, bfloat16)],
)
def test_values_round_to_the_nearest_code(library, scaling, m, k, dtype):
    x = tokens(m, k, dtype)
    x[-1, -1] = -30000
    assert_quantised(library, quantise_activations(library.put(x), scaling, pdl=True), x)


@pytest.mark.parametrize("columns", [slice(8, 136), slice(1, 129), slice(0, 256, 2)], ids=str)
def test_views(library, columns):
    x = tokens(3, 256)
    quantised = quantise_activations(library.put(x)[:, columns], "block")
    assert_quantised(library, quantised, x[:, columns])


@each_scaling
@pytest.mark.parametrize("k", [1, 1368, 1001, 16392])
def test_a_ragged_row_ends_in_zeros_and_nothing_after_it_is_read(library, scaling, k):
    x = tokens(3, k)
    x[-1, -1] = -30000
    if k % 2 == 0:
        x[1, 0] = np.inf  # It lies where the first row's last run would end.
    given, scheme, width = library.put(x), token_scheme(scaling), round_up(k, 16)
    codes = library.put(np.full((3, width), 0x7F, np.uint8))
    scales = library.put(np.zeros(token_scales_shape(scheme.scaling, 3, k), np.float32))
    addresses = [view_of(array).address for array in (given, codes, scales)]
    layout = MatrixLayout("bf16", "row", 3, k, address=addresses[0])
    Quantiser(layout, scheme, 0).bind(*addresses, 0, framework_of(given).stream(0), False)()

    codes, scales = library.get(codes)[::2], library.get(scales)[..., [0, 2]]
    assert not codes[:, k:].any()
    on_host = SimpleNamespace(data=codes[:, :k], scales=scales, scaling=scheme.scaling)
    assert_quantised(SimpleNamespace(get=np.asarray), on_host, x[::2])


@each_scaling
def test_zeros_stay_zeros(library, scaling):
    x = np.zeros((2, 128), bfloat16)
    assert_quantised(library, quantise_activations(library.put(x), scaling), x)


@each_scaling
def test_no_tokens(library, scaling):
    assert quantise_activations(library.put(tokens(0, 128)), scaling).data.shape == (0, 128)


def weight(library, scaling, activations, input_scale=None):
    scales = np.ones((8, 1) if scaling == "channel" else (1, 2 if scaling == "block" else 1))
    arrays = np.zeros((8, 256), np.uint8), scales.astype(np.float32)
    if input_scale:
        input_scale = library.put(np.full(1, input_scale, np.float32))
    return Fp8Weight(*map(library.put, arrays), scaling, activations, input_scale)


def values_and_scales(library, quantised):
    scales = library.get(quantised.scales)
    scales = scales[:, : quantised.m].T.repeat(128, 1) if scales.ndim == 2 else scales[:, None]
    return library.get(quantised.data).view(float8_e4m3fn).astype(np.float32), scales


@each_scaling
def test_a_static_scale_is_used_as_it_is_and_saturates(library, scaling):
    x = tokens(3, 256)
    x[1, 7] = 1e6
    quantised = quantise_activations(library.put(x), weight(library, scaling, "static", 2**-10))
    codes, scales = values_and_scales(library, quantised)
    assert (quantised.scaling, set(scales.flat)) == (scaling, {2**-10})
    expected = (x.astype(np.float32) * 2**10).clip(-448, 448).astype(float8_e4m3fn)
    np.testing.assert_array_equal(codes, expected.astype(np.float32))


def test_ue8m0_scales_are_the_least_powers_of_two_that_fit(library):
    x = tokens(5, 256)
    x[0, 0] = 448 * 4
    quantised = quantise_activations(library.put(x), weight(library, "block", "dynamic_ue8m0"))
    codes, scales = values_and_scales(library, quantised)
    largest = abs(x.astype(np.float32)).reshape(5, 2, 128).max(2).repeat(128, 1)
    np.testing.assert_array_equal(scales, 2 ** np.ceil(np.log2(largest / 448)))
    expected = (x.astype(np.float32) / scales).astype(float8_e4m3fn)
    np.testing.assert_array_equal(codes, expected.astype(np.float32))


@each_scaling
def test_a_nan_stays_in_its_place(library, scaling):
    x = tokens(2, 128)
    x[0, 5] = np.nan
    codes = library.get(quantise_activations(library.put(x), scaling).data)
    assert np.argwhere(codes & 0x7F == 0x7F).tolist() == [[0, 5]]


@emulator_only
def test_refusals_name_the_cause(library):
    with pytest.raises(InvalidProblem, match="multiple of 16, not 40"):
        quantise_activations(tokens(1, 40), "block")
    with pytest.raises(InvalidProblem, match="bf16 or fp16"):
        quantise_activations(tokens(1, 64, np.float32), "block")
    with pytest.raises(InvalidProblem, match=r"must be float32 \[2, 4\], not float32 \[3, 2\]"):
        Fp8Activations(np.zeros((3, 256), np.uint8), np.ones((3, 2), np.float32), "block")
    with pytest.raises(InvalidProblem, match="takes its tokens as they are"):
        quantise_activations(tokens(1, 256), weight(library, "block", "unquantised"))
    with pytest.raises(InvalidProblem, match="makes i8 tokens itself"):
        quantise_activations(tokens(1, 64), Int8Weight.quantise(tokens(8, 64)))
    library.device_class = CATALOGUE["a100"]
    with pytest.raises(InvalidProblem, match="sm_80 has no FP8 units"):
        quantise_activations(tokens(1, 64), "block")

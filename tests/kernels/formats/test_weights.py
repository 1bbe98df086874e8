import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

from gemmtune_kernels.formats import parse_format
from gemmtune_kernels.formats.dense import DenseWeight
from gemmtune_kernels.formats.fp8 import Fp8Weight
from gemmtune_kernels.formats.gating import interleave_gate_up
from gemmtune_kernels.formats.w4a16 import Int4Weight
from gemmtune_kernels.formats.w8a16 import W8A16Weight
from gemmtune_kernels.formats.weight import QuantisedWeight
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.errors import InvalidProblem, NoGpu
from tests.emulator.libraries import emulator_only, host_libraries

FORMATS = {
    "int4": lambda matrix: Int4Weight.quantise(matrix, group_size=64),
    "tensor": lambda matrix: Fp8Weight.quantise(matrix, scaling="tensor"),
    "channel": lambda matrix: Fp8Weight.quantise(matrix, scaling="channel"),
    "block": Fp8Weight.quantise,
}
each_format = pytest.mark.parametrize("quantise", FORMATS.values(), ids=FORMATS)


def matrix(*shape, seed=0, dtype=bfloat16):
    """Its magnitude changes along both axes, so that a misplaced scale shows."""
    rows, columns = np.indices(shape[-2:])
    values = np.random.default_rng(seed).normal(size=shape)
    return (values * 2.0 ** (rows // 50 - columns // 70)).astype(dtype)


@host_libraries
@pytest.mark.parametrize(
    ("group_size", "symmetric", "dtype"),
    [(32, False, bfloat16), (128, True, np.float16), (None, False, np.float32)],
)
def test_int4_rounds_to_the_nearest_code(library, group_size, symmetric, dtype):
    values = matrix(2, 70, 384, dtype=dtype)
    values[0, 0] = 0
    weight = Int4Weight.quantise(library.put(values), group_size=group_size, symmetric=symmetric)
    assert (weight.groups, weight.a_dtype) == (2, "fp16" if dtype is np.float16 else "bf16")

    groups = values.astype(float).reshape(2, 70, -1, group_size or 384)
    high, low = groups.max(-1, initial=0), groups.min(-1, initial=0)
    step = (2 * np.maximum(high, -low) if symmetric else high - low) / 15
    errors = abs(library.get(weight.dequantise()).reshape(groups.shape) - groups)
    assert (errors.max(-1) <= 0.56 * step).all()  # Half a step, and the rounding of the scale.


@pytest.mark.parametrize(("k", "group_size"), [(10944, 128), (200, 64), (72, 32), (96, 128)])
def test_the_last_int4_group_may_be_short(k, group_size):
    random, count = np.random.default_rng(0), -(-k // group_size)
    codes, zeros = random.integers(16, size=(2, 24, k)), random.integers(16, size=(2, 24, count))
    scales = random.integers(1, 99, zeros.shape).astype(np.float32)
    group = np.arange(k) // group_size
    expected = (codes - zeros[..., group]) * scales[..., group]

    weight = Int4Weight.from_codes(codes, scales, zeros, group_size=group_size)
    np.testing.assert_array_equal(weight.dequantise(), expected)
    last = (count - 1) * group_size
    np.testing.assert_array_equal(
        weight.shard(columns=(last, k)).dequantise(), expected[..., last:]
    )
    both = interleave_gate_up(weight, weight).dequantise()
    np.testing.assert_array_equal(both[:, 8:16], expected[:, :8])
    rounded = Int4Weight.quantise(expected, group_size=group_size).dequantise()
    assert (abs(rounded - expected) <= 0.56 * scales[..., group]).all()


@host_libraries
@pytest.mark.parametrize(
    ("scaling", "height", "width"), [("tensor", 200, 300), ("channel", 1, 300), ("block", 128, 128)]
)
def test_fp8_fills_the_range_under_each_scale(library, scaling, height, width):
    values = matrix(200, 300).astype(np.float32)
    weight = Fp8Weight.quantise(library.put(values), scaling=scaling)
    scales = library.get(weight.scales)
    for i, j in np.ndindex(scales.shape):
        covered = values[i * height :, j * width :][:height, :width]
        assert scales[i, j] == pytest.approx(abs(covered).max() / 448)
    found = library.get(weight.dequantise())
    np.testing.assert_allclose(found, values, rtol=1 / 16, atol=scales.max() / 1024)


@host_libraries
@each_format
def test_interleaving_keeps_every_value(library, quantise):
    gate, up = (quantise(library.put(matrix(2, 200, 192, seed=seed))) for seed in (1, 2))
    both = library.get(interleave_gate_up(gate, up).dequantise()).reshape(2, 25, 2, 8, 192)
    for half, weight in enumerate((gate, up)):
        expected = library.get(weight.dequantise())
        np.testing.assert_array_equal(both[:, :, half].reshape(expected.shape), expected)


@host_libraries
@pytest.mark.parametrize(("shape", "axis"), [((16,), None), ((16, 3), None), ((1, 16), -1)])
def test_dense_arrays_interleave_in_runs_of_eight(library, shape, axis):
    gate, up = (library.put(np.full(shape, value, bfloat16)) for value in (1, 2))
    both = interleave_gate_up(gate, up, axis=axis)
    both = library.get(both.data if shape == (16, 3) else both)
    assert both.dtype == bfloat16
    assert np.moveaxis(both, axis or 0, 0).reshape(32, -1)[:, 0].tolist() == ([1] * 8 + [2] * 8) * 2


@host_libraries
def test_interleaved_dense_matrices_name_their_layout_and_go_on_naming_it(library):
    gate, up = (matrix(16, 64, seed=seed) for seed in (1, 2))
    expected = np.concatenate([gate[:8], up[:8], gate[8:], up[8:]]).astype(np.float32)
    both = interleave_gate_up(library.put(gate), library.put(up))
    experts = DenseWeight.stack([both] * 3)
    assert (experts.shape, experts.dtype) == ((3, 32, 64), both.data.dtype)
    np.testing.assert_array_equal(library.get(experts.dequantise())[2], expected)
    assert experts.gate_up == FORMATS["int4"](experts).gate_up == "interleaved"


@pytest.mark.parametrize("name", FORMATS)
def test_a_concatenated_weight_is_repacked_only_if_its_kernels_need_that(name):
    plain = FORMATS[name](matrix(2, 400, 192))
    gated, expected = plain.as_gate_up("concatenated"), plain.dequantise()
    if name == "int4":
        assert gated.gate_up == "interleaved"
        expected = interleave_gate_up(expected[:, :200], expected[:, 200:]).data
    else:
        assert gated.gate_up == "concatenated" and gated.data is plain.data
    restored = QuantisedWeight.restore(gated.header(), gated.state())
    assert restored.as_gate_up(gated.gate_up) is restored
    shard = restored.shard(columns=(128, 192))
    assert shard.gate_up == gated.gate_up
    np.testing.assert_array_equal(shard.dequantise(), expected[..., 128:])


@host_libraries
@pytest.mark.parametrize("name", FORMATS)
def test_a_shard_keeps_its_values_and_pads_only_with_zeros(library, name):
    weight = FORMATS[name](library.put(matrix(2, 400, 576)))
    expected = library.get(weight.dequantise())[:, 192:384, 384:576]
    if name == "block":
        expected = np.pad(expected, ((0, 0), (64, 0), (0, 0)))
    shard = weight.shard(rows=(192, 384), columns=(384, 576))
    np.testing.assert_array_equal(library.get(shard.dequantise()), expected)


@host_libraries
@each_format
def test_a_saved_weight_loads_as_it_was(library, quantise, tmp_path):
    half = quantise(library.put(matrix(8, 64, dtype=np.float16)))
    weight = interleave_gate_up(half, half)
    weight.save(tmp_path / "weight")
    loaded = QuantisedWeight.load(tmp_path / "weight", like=weight.data)
    assert (type(loaded.data), loaded.header()) == (type(weight.data), weight.header())
    np.testing.assert_array_equal(
        library.get(loaded.dequantise()), library.get(weight.dequantise())
    )
    assert [path.name for path in tmp_path.iterdir()] == ["weight"]


@each_format
def test_another_layout_version_is_refused(quantise):
    weight = quantise(matrix(8, 64))
    kind, version, *rest = weight.header()
    with pytest.raises(InvalidProblem, match="layout version 2, but this release reads version 1"):
        QuantisedWeight.restore((kind, version + 1, *rest), weight.state())


def test_loading_without_a_gpu_says_what_to_pass(tmp_path, monkeypatch):
    Fp8Weight.quantise(matrix(8, 64)).save(tmp_path / "weight")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(NoGpu, match="NumPy array as `like`"):
        QuantisedWeight.load(tmp_path / "weight")


def test_a_truncated_file_is_refused(tmp_path):
    path = tmp_path / "weight"
    Fp8Weight.quantise(matrix(8, 64)).save(path)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InvalidProblem, match="not a saved weight"):
        QuantisedWeight.load(path, like=matrix(1, 1))


@pytest.mark.parametrize(("name", "kind"), [("w4a16", Int4Weight), ("fp8", Fp8Weight)])
def test_a_format_quantises_with_its_usual_settings(name, kind):
    values = matrix(16, 200)
    weight = parse_format(name).quantise(values)
    assert Problem(1, **weight.problem_fields()).key.startswith(f"n=16 k=200 dtype={name}")
    np.testing.assert_array_equal(weight.data, kind.quantise(values).data)


CODES, SCALES = np.zeros((8, 256), np.uint8), np.ones((8, 2), np.float32)
INT4, FP8 = Int4Weight.from_codes(CODES, SCALES), Fp8Weight(CODES, SCALES[:1], "block", "dynamic")
GATED = Fp8Weight.quantise(matrix(16, 8)).as_gate_up("concatenated")
REFUSALS = {
    "pass group_size": lambda: Int4Weight.from_codes(CODES[:, :192], SCALES),
    "groups of 64 do not give": lambda: Int4Weight.from_codes(CODES, SCALES, group_size=64),
    "must be 32, 64, 128 or k": lambda: Int4Weight.quantise(matrix(8, 64), group_size=16),
    "not fp32": lambda: Int4Weight.quantise(matrix(8, 128), a_dtype="float32"),
    "NaN or infinity": lambda: Fp8Weight.quantise(np.full((8, 8), np.inf)),
    "must be bf16, fp16 or fp32, not uint8": lambda: Fp8Weight.quantise(CODES),
    r"must be \[n, k\] or": lambda: Fp8Weight.quantise(SCALES[0]),
    "unknown scaling 'row'": lambda: Fp8Weight.quantise(SCALES, scaling="row"),
    r"scales must have shape \[8, k": lambda: Int4Weight.from_codes(CODES, SCALES.T),
    "3 groups of scales do not divide": lambda: Int4Weight.from_codes(CODES, np.ones((8, 3))),
    "zeros must have the scales' shape": lambda: Int4Weight.from_codes(CODES, SCALES, CODES),
    "from 0 to 15, not from 16": lambda: Int4Weight.from_codes(CODES + 16, SCALES),
    "too large for fp16": lambda: Int4Weight.from_codes(CODES, SCALES * 1e5, a_dtype="fp16"),
    "a packed 8×512 weight": lambda: Int4Weight(INT4.data, 8, 512, 128, "bf16"),
    "layout version 0": lambda: Int4Weight(INT4.data, 8, 256, 128, "bf16", layout_version=0),
    r"must be float32 \[1, 2\], not float32 \[8, 2\]": lambda: Fp8Weight(
        CODES, SCALES, "block", "dynamic"
    ),
    "no weight has header": lambda: QuantisedWeight.restore(INT4.header()[:3], INT4.state()),
    "experts must be alike": lambda: Int4Weight.stack([INT4, FP8]),
    "gate and up must be alike": lambda: interleave_gate_up(SCALES, INT4),
    "multiple of 8 rows, not 2": lambda: interleave_gate_up(SCALES.T, SCALES.T),
    "cut through groups of 128": lambda: INT4.shard(columns=(0, 200)),
    "not a part of 0:8": lambda: FP8.shard(rows=(4, 12)),
    "not a part of 0:2": lambda: DenseWeight(SCALES).shard(columns=(0, 3)),
    "before interleaving": lambda: interleave_gate_up(FP8, FP8).shard(rows=(0, 8)),
    "hold gate and up, concatenated": lambda: GATED.shard(rows=(0, 8)),
    "concatenated, so they are not interleaved": lambda: GATED.as_gate_up("interleaved"),
    "interleaved, so they are not concatenated": lambda: interleave_gate_up(
        SCALES, SCALES
    ).as_gate_up("concatenated"),
    "holds gate and up already": lambda: interleave_gate_up(GATED, GATED),
    "7 rows do not divide": lambda: DenseWeight(SCALES[:7]).as_gate_up("concatenated"),
    "8 rows do not divide": lambda: INT4.as_gate_up("concatenated"),
    "unknown gate_up 'fused'": lambda: INT4.as_gate_up("fused"),
    "cannot span interleaved rows": lambda: Fp8Weight.quantise(matrix(16, 8)).as_gate_up(
        "interleaved"
    ),
    "as_gate_up repacks": lambda: Int4Weight(INT4.data, 16, 256, 128, "bf16", "concatenated"),
    "cannot be quantised to bf16": lambda: parse_format("bf16").quantise(SCALES),
    r"alike, not <float32 \[8, 2\]> and": lambda: DenseWeight.stack(
        [DenseWeight(SCALES), DenseWeight(SCALES, "interleaved")]
    ),
    "must be contiguous": lambda: Fp8Weight(
        CODES[:, :200], SCALES[:1], "block", "dynamic"
    ).matrix_param(),
}


@emulator_only
@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_cause(library, message):
    with pytest.raises(InvalidProblem, match=message):
        REFUSALS[message]()


@pytest.mark.parametrize("kind", [Int4Weight, W8A16Weight])
@pytest.mark.parametrize(
    ("columns", "group_size"), [((128, 400), 128), ((0, 192), 64), ((96, 192), 32)]
)
def test_a_shard_that_cuts_a_group_has_smaller_groups_and_the_same_values(
    kind, columns, group_size
):
    weight = kind.quantise(np.random.default_rng(0).normal(size=(2, 24, 400)))
    shard = weight.shard(columns=columns)
    assert shard.group_size == group_size
    np.testing.assert_array_equal(shard.dequantise(), weight.dequantise()[..., slice(*columns)])


@pytest.mark.parametrize("symmetric", [False, True])
def test_eight_bit_integers_are_within_half_a_step(symmetric):
    given = np.random.default_rng(0).uniform(-1, 1, (24, 256))
    found = W8A16Weight.quantise(given, symmetric=symmetric, a_dtype="fp16").dequantise()
    assert abs(found - given).max() < 1.2 / 255

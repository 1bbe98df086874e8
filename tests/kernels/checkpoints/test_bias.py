"""A checkpoint's bias stays with its weight, whatever is done to that."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from gemmtune_kernels.checkpoints.layer import load_weight
from gemmtune_kernels.formats.fp8 import Fp8Weight
from gemmtune_kernels.formats.gating import interleave_gate_up
from gemmtune_kernels.formats.weight import QuantisedWeight
from tests.emulator.libraries import host_libraries
from tests.kernels.checkpoints.writers import AWQ, FP8_BLOCKS, Fp8Layer, IntegerLayer

BIAS = np.arange(1, 201).astype(bfloat16)
LAYERS = {
    "4-bit": (IntegerLayer(n=200, scale_type=bfloat16).awq(), AWQ),
    "fp8": (Fp8Layer((2, 3)).tensors(), FP8_BLOCKS),
    "dense": ({"weight": np.ones((200, 128), bfloat16)}, None),
}


def load(library, name, bias=BIAS, **options):
    tensors, config = LAYERS[name]
    tensors = {key: library.put(tensor) for key, tensor in (tensors | {"bias": bias}).items()}
    return load_weight(tensors, config, **options)


@host_libraries
@pytest.mark.parametrize("name", LAYERS)
def test_joined_weights_join_their_biases(library, name):
    gate, up = load(library, name), load(library, name, np.zeros_like(BIAS))
    assert up.bias is None
    zeros = np.zeros_like(BIAS)
    assert_array_equal(library.get(type(gate).stack([up, gate]).bias), [zeros, BIAS], strict=True)
    both = library.get(interleave_gate_up(gate, up).bias)
    assert_array_equal(both, interleave_gate_up(BIAS, zeros), strict=True)


@host_libraries
@pytest.mark.parametrize("name", ["4-bit", "fp8"])
def test_shards_and_archives_keep_it(library, name, tmp_path):
    weight = load(library, name)
    expected = BIAS[8:40] if name == "4-bit" else np.pad(BIAS[8:40], (8, 88))
    assert_array_equal(library.get(weight.shard(rows=(8, 40)).bias), expected, strict=True)
    assert_array_equal(library.get(weight.shard(columns=(0, 128)).bias), BIAS)
    assert weight.shard(columns=(128, 256)).bias is None
    weight.save(tmp_path / "w")
    loaded = QuantisedWeight.load(tmp_path / "w", like=weight.data)
    assert_array_equal(library.get(loaded.bias), BIAS, strict=True)


@host_libraries
def test_a_dense_shard_is_a_copy_and_only_the_first_of_columns_keeps_it(library):
    values = np.random.default_rng(0).normal(size=(200, 128)).astype(bfloat16)
    weight = load_weight({"weight": library.put(values.copy()), "bias": library.put(BIAS)}, None)
    first, second = weight.shard(rows=(8, 40)), weight.shard(columns=(50, 128))
    weight.data[...] = 0
    assert_array_equal(library.get(first.data), values[8:40], strict=True)
    assert_array_equal(library.get(first.bias), BIAS[8:40], strict=True)
    assert_array_equal(library.get(second.data), values[:, 50:], strict=True)
    assert second.bias is None


@host_libraries
def test_it_takes_the_type_of_a_4_bit_layers_tokens_and_survives_quantising(library):
    bias = load(library, "4-bit", a_dtype="fp16").bias
    assert_array_equal(library.get(bias), BIAS.astype(np.float16), strict=True)
    assert_array_equal(library.get(Fp8Weight.quantise(load(library, "dense")).bias), BIAS)

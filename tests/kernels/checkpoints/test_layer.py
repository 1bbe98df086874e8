"""`load_weight`, which reads a layer's tensors as its model's config says."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e8m0fnu
from numpy.testing import assert_array_equal

from gemmtune_kernels.checkpoints.layer import load_weight
from gemmtune_kernels.values.errors import InvalidProblem
from tests.kernels.checkpoints.writers import (
    AWQ,
    FP8,
    FP8_BLOCKS,
    GPTQ,
    INT4,
    Fp8Layer,
    IntegerLayer,
    K,
    compressed,
    group,
    without,
)

LAYER, SYMMETRIC, BY_ROW = IntegerLayer(), IntegerLayer(zero=8), IntegerLayer(group_size=K)
SHORT = IntegerLayer(k=192, group_size=128)
TENSOR, CHANNEL, BLOCK = Fp8Layer(()), Fp8Layer((200, 1)), Fp8Layer((2, 3), float8_e8m0fnu)
INPUT_SCALE = {"input_scale": np.array(0.5, bfloat16)}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": False}
DOWN = "model.layers.0.mlp.down_proj"


def e4m3(strategy, **settings):
    return {"num_bits": 8, "type": "float", "strategy": strategy, **settings}


IN_BLOCKS = e4m3("block", block_structure=[128, 128])
PER_TOKEN = e4m3("token", dynamic=True)


@pytest.mark.parametrize(
    ("layer", "tensors", "config"),
    [
        (LAYER, LAYER.awq(), AWQ),
        (LAYER, LAYER.awq(), {"quant_method": "awq", "w_bit": "4", "q_group_size": 64.0}),
        (SHORT, SHORT.awq(), AWQ | {"group_size": 128}),
        (LAYER, LAYER.gptqmodel(), GPTQ | {"damp_percent": 0.1, "rotation": None}),
        (LAYER, LAYER.gptq_v2(), GPTQ | {"checkpoint_format": "gptq_v2"}),
        (LAYER, LAYER.gptq_v2(), GPTQ | {"format": "gptq_v2"}),
        (LAYER, LAYER.gptqmodel(), AUTO_ROUND),
        (LAYER, LAYER.gptq_v2(), AUTO_ROUND | {"packing_format": "auto_round:gptqmodel"}),
        (LAYER, LAYER.awq(), AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
        (LAYER, LAYER.gptqmodel(), GPTQ | {"desc_act": True}),
        (LAYER, without(LAYER.gptqmodel(), "g_idx"), GPTQ),
        (SYMMETRIC, SYMMETRIC.autogptq(), GPTQ | {"sym": True}),
        (SYMMETRIC, SYMMETRIC.gptq_v2(), GPTQ | {"sym": True, "format": "gptq_v2"}),
        (BY_ROW, BY_ROW.gptqmodel(), GPTQ | {"group_size": -1, "desc_act": True}),
        (LAYER, LAYER.gptqmodel(), GPTQ | {"group_size": 32, "dynamic": {"+:.*": GPTQ}}),
        (LAYER, LAYER.pack_quantized(), compressed(INT4, format="pack-quantized")),
        (BY_ROW, BY_ROW.pack_quantized(), compressed({"num_bits": 4, "group_size": -1})),
        (
            SYMMETRIC,
            without(SYMMETRIC.pack_quantized(), "weight_zero_point"),
            compressed(INT4 | {"symmetric": True, "actorder": "weight"}),
        ),
    ],
)
def test_4_bit_layers(layer, tensors, config):
    assert_array_equal(load_weight(tensors, config).dequantise(), layer.matrix())


def test_only_the_experts_have_the_experts_format():
    config = FP8_BLOCKS | {"store_dtype": "mxfp4"}
    assert load_weight(BLOCK.tensors(), config, name=DOWN).scaling == "block"
    with pytest.raises(InvalidProblem, match="to hold FP4"):
        load_weight(BLOCK.tensors(), config, name="model.layers.0.mlp.experts.3.down_proj")


def test_a_config_that_names_gptqmodel_settles_whose_zero_points_they_are():
    layer = IntegerLayer(zero=5)
    layer.zeros[6:8, 0] = 0, 1
    config = GPTQ | {"meta": {"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]}}
    assert_array_equal(load_weight(layer.gptqmodel(), config).dequantise(), layer.matrix())


@pytest.mark.parametrize(
    ("layer", "extra", "config", "activations"),
    [
        (TENSOR, {"k_scale": TENSOR.scales}, FP8, "dynamic"),
        (TENSOR, INPUT_SCALE, FP8 | {"activation_scheme": "static"}, "static"),
        (BLOCK, {}, FP8_BLOCKS, "dynamic"),
        (BLOCK, {}, FP8_BLOCKS | {"scale_fmt": "ue8m0"}, "dynamic_ue8m0"),
        (
            BLOCK,
            {"weight_scale": BLOCK.scales.view(np.uint8)},
            FP8_BLOCKS | {"scale_fmt": "ue8m0"},
            "dynamic_ue8m0",
        ),
        (CHANNEL, {}, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "dynamic"),
        (TENSOR, INPUT_SCALE, {"quantization": {"quant_algo": "FP8"}}, "static"),
        (TENSOR, {}, {"quant_algo": "FP8"}, "unquantised"),
        (
            BLOCK,
            {"weight_scale": BLOCK.scales[:, None, :, None]},
            {"quant_algo": "FP8_PB_WO", "group_size": 128},
            "unquantised",
        ),
        (CHANNEL, {}, compressed(e4m3("channel")), "unquantised"),
        (CHANNEL, {}, compressed(e4m3("channel"), PER_TOKEN), "dynamic"),
        (TENSOR, INPUT_SCALE, compressed(e4m3("tensor"), e4m3("tensor")), "static"),
        (BLOCK, {}, compressed(IN_BLOCKS, e4m3("group", dynamic=True, group_size=128)), "dynamic"),
    ],
)
def test_the_checkpoint_decides_what_becomes_of_the_tokens(layer, extra, config, activations):
    weight = load_weight(layer.tensors() | extra, config)
    assert_array_equal(weight.dequantise(), layer.matrix())
    assert weight.activations == activations
    assert weight.input_scale == (0.5 if activations == "static" else None)


@pytest.mark.parametrize("config", [None, {}, AWQ, {"quant_method": "mxfp4"}])
def test_a_plain_weight_is_itself(config):
    matrix = LAYER.matrix().astype(bfloat16)
    weight = load_weight({"weight": matrix}, config)
    assert weight.data is matrix
    assert weight.dequantise().dtype == np.float32
    assert_array_equal(weight.dequantise(), matrix)


def test_ignoring_a_parent_does_not_hide_its_quantised_children():
    config = compressed(INT4, ignore=["model.layers.0.mlp"])
    weight = load_weight(LAYER.pack_quantized(), config, name=DOWN)
    assert_array_equal(weight.dequantise(), LAYER.matrix())


def test_a_name_chooses_among_schemes_that_the_tensors_fit():
    groups = {
        "all": group(["Linear"], INT4),
        "mlp": group(["re:.*mlp"], e4m3("channel"), PER_TOKEN),
        "first": group([DOWN], e4m3("channel")),
    }
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    assert load_weight(LAYER.pack_quantized(), config).group_size == 64
    assert load_weight(CHANNEL.tensors(), config, name=DOWN).activations == "unquantised"
    for other in (DOWN.replace("0", "10"), "model.visual.layers.0.mlp.down_proj"):
        assert load_weight(CHANNEL.tensors(), config, name=other).activations == "dynamic"
    with pytest.raises(InvalidProblem, match="pass the name"):
        load_weight(CHANNEL.tensors(), config)


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (LAYER.awq() | {"pre_quant_scale": LAYER.scales}, AWQ, "holds pre_quant_scale"),
        (without(LAYER.awq(), "qzeros"), AWQ, "calls for the tensor qzeros"),
        (LAYER.awq(), None, r"qweight \(int32\)"),
        (LAYER.awq(), AWQ | {"version": "gemv"}, "version = 'gemv'"),
        (LAYER.awq(), AWQ | {"group_size": 128}, "groups of 128"),
        (LAYER.awq(), AWQ | {"group_size": "many"}, "group_size must be a whole number"),
        (LAYER.awq(), "awq", "must be an object"),
        (LAYER.gptqmodel(), GPTQ | {"rotation": "hadamard"}, "rotation = 'hadamard'"),
        (LAYER.gptqmodel(), GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (LAYER.gptqmodel(), GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}, "beside"),
        (LAYER.gptqmodel(), GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "2-bit gptq"),
        (LAYER.gptqmodel(), GPTQ | {"dynamic": {"-:(": {}}}, "bad pattern"),
        (without(LAYER.gptqmodel(), "g_idx"), GPTQ | {"desc_act": True}, "the tensor g_idx"),
        (SYMMETRIC.gptq_v2(), GPTQ | {"sym": True}, "stored as gptq_v2"),
        (without(LAYER.pack_quantized(), "weight_zero_point"), compressed(INT4), "zero_point"),
        (LAYER.pack_quantized(), compressed(INT4 | {"actorder": "group"}), "weight_g_idx"),
        (LAYER.pack_quantized(), compressed(INT4 | {"twist": 1}), r"group_0\.weights\.twist"),
        (LAYER.pack_quantized(), compressed(INT4, transform_config={"r": 1}), "transform_config"),
        (LAYER.pack_quantized(), compressed(INT4, format="marlin-24"), "marlin-24"),
        (LAYER.pack_quantized(), compressed(INT4, {"type": "int"}), "with int8 activations"),
        (CHANNEL.tensors(), compressed(e4m3("tensor")), r"not \[\] \(tensor\)"),
        (TENSOR.tensors() | INPUT_SCALE, FP8, "holds input_scale"),
        (TENSOR.tensors(), FP8 | {"activation_scheme": "static"}, "the tensor input_scale"),
        (TENSOR.tensors() | {"weight_zero_point": np.ones(1)}, FP8, "must be zero"),
        (TENSOR.tensors() | {"weight_scale_inv": TENSOR.scales}, FP8, "holds weight_scale_inv"),
        (BLOCK.tensors() | {"weight_scale": BLOCK.scales.view(np.uint8)}, FP8_BLOCKS, "not uint8"),
        (BLOCK.tensors(), FP8_BLOCKS | {"storage": "mxfp4"}, "storage"),
        (TENSOR.tensors() | {"weight": LAYER.scales}, FP8, "holds weight_scale"),
        (LAYER.awq() | {"bias": LAYER.scales}, AWQ, r"bias must have shape \[24\]"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tensors, config, cause):
    with pytest.raises(InvalidProblem, match=cause):
        load_weight(tensors, config, name=DOWN)


def test_the_configs_that_transformers_writes_are_understood():
    transformers = pytest.importorskip("transformers")
    for layer, tensors, config in [
        (LAYER, LAYER.awq(), transformers.AwqConfig(group_size=64)),
        (LAYER, LAYER.gptqmodel(), transformers.GPTQConfig(4, group_size=64, dataset="c4")),
        (BLOCK, BLOCK.tensors("weight_scale_inv"), transformers.FineGrainedFP8Config()),
        (CHANNEL, CHANNEL.tensors(), transformers.FbgemmFp8Config()),
    ]:
        assert_array_equal(load_weight(tensors, config.to_dict()).dequantise(), layer.matrix())


AUTO_ROUND_FP8 = FP8_BLOCKS | {
    "autoround_version": "0.16.1",
    "bits": 8,
    "data_type": "fp",
    "group_size": [128, 128],
    "sym": True,
    "act_bits": 8,
    "extra_config": {".*self_attn.*": {"bits": 16, "data_type": "float"}},
}


@pytest.mark.parametrize(
    ("layer", "tensors", "config"),
    [
        (TENSOR, TENSOR.tensors(), {"quant_algo": "FP8", "quant_library": "modelopt"}),
        (TENSOR, TENSOR.tensors() | {"k_bias": np.ones((4, 1, 50))}, {"quant_algo": "FP8"}),
        (BLOCK, BLOCK.tensors("weight_scale_inv"), AUTO_ROUND_FP8),
        (
            LAYER,
            LAYER.gptqmodel(),
            AUTO_ROUND | {"static_kv_dtype": "fp8", "static_kv_granularity": "tensor"},
        ),
    ],
)
def test_what_has_no_bearing_on_the_product_is_accepted(layer, tensors, config):
    assert_array_equal(load_weight(tensors, config, name=DOWN).dequantise(), layer.matrix())


def test_an_embedding_has_the_group_that_targets_its_class():
    groups = {"a": group(["Linear"], INT4 | {"num_bits": 8}), "b": group(["Embedding"], INT4)}
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    for name in ("model.embed_tokens", "gpt_neox.embed_in", "transformer.word_embeddings"):
        weight = load_weight(LAYER.pack_quantized(), config, name=name)
        assert_array_equal(weight.dequantise(), LAYER.matrix())
    with pytest.raises(InvalidProblem, match="8-bit values"):
        load_weight(LAYER.pack_quantized(), config, name="embed_out")

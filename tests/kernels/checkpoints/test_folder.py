"""`load_checkpoint`, on folders that the safetensors library has written."""

import json
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

from gemmtune_kernels.checkpoints.folder import load_checkpoint
from gemmtune_kernels.values.errors import InvalidProblem
from tests.emulator.libraries import CuPy, Torch
from tests.kernels.checkpoints.writers import (
    FP8_BLOCKS,
    GPT_OSS,
    GPTQ,
    Fp4Layer,
    Fp8Layer,
    IntegerLayer,
    gpt_oss_tensors,
)

DOWN, ROUTER = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.gate"
FP8_LAYER, INT4_LAYER = Fp8Layer((2, 3), float8_e8m0fnu), IntegerLayer()
PLAIN = np.arange(12).reshape(3, 4).astype(bfloat16)
OTHERS = {
    f"{ROUTER}.weight": PLAIN,
    f"{ROUTER}.e_score_correction_bias": np.ones(3, np.float32),
    "model.norm.weight": PLAIN[0],
    "model.conv1d.weight": PLAIN[:, None],
    "model.mask": np.ones(3, bool),
}


def write(folder, layer, config, shards=1, others=OTHERS):
    """Tensors are dealt out in turn, so a layer straddles the shards."""
    tensors = {f"{DOWN}.{name}": tensor.copy() for name, tensor in layer.items()} | others
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_fp8(folder, **options):
    config = {"text_config": {"quantization_config": FP8_BLOCKS}}
    return write(folder, FP8_LAYER.tensors("weight_scale_inv"), config, **options)


@pytest.mark.parametrize("shards", [1, 3])
def test_each_matrix_is_loaded_and_nothing_else(tmp_path, shards):
    weights = load_checkpoint(write_fp8(tmp_path, shards=shards))
    assert weights.keys() == {DOWN, ROUTER}
    assert_array_equal(weights[DOWN].dequantise(), FP8_LAYER.matrix())
    assert_array_equal(weights[ROUTER].data, PLAIN, strict=True)


def test_gpt_oss_has_a_weight_for_each_projection_of_its_experts(tmp_path):
    layer, module = Fp4Layer(32, float8_e8m0fnu, (2, 16, 32)), "model.layers.0.mlp.experts"
    tensors = {
        f"{module}.{name}": tensor
        for projection in ("gate_up_proj", "down_proj")
        for name, tensor in gpt_oss_tensors(projection, layer, np.ones((2, 16), bfloat16)).items()
    }
    weights = load_checkpoint(write(tmp_path, {}, {"quantization_config": GPT_OSS}, 2, tensors))
    assert sorted(weights) == [f"{module}.down_proj", f"{module}.gate_up_proj"]
    assert_array_equal(weights[f"{module}.down_proj"].dequantise(), layer.matrix())
    assert weights[f"{module}.gate_up_proj"].gate_up == "interleaved"


NV, MX = Fp4Layer(16, float8_e4m3fn), Fp4Layer(32, float8_e8m0fnu)
STORED = {
    "fp8": (FP8_LAYER.tensors("weight_scale_inv"), FP8_BLOCKS),
    "gptq": (INT4_LAYER.gptqmodel(), GPTQ),
    "8 bits, reordered": (IntegerLayer(bits=8, reordered=True).gptqmodel(), GPTQ | {"bits": 8}),
    "nvfp4": (
        {"weight": NV.pairs, "weight_scale": NV.scales, "weight_scale_2": np.array(2, np.float32)},
        {"quant_algo": "NVFP4"},
    ),
    "mxfp4": ({"weight": MX.pairs, "weight_scale": MX.scales}, {"quant_algo": "MXFP4"}),
}


@pytest.mark.parametrize(
    "place",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cupy", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("name", STORED)
def test_the_arrays_go_where_the_caller_has_one(tmp_path, place, name):
    library = CuPy() if place == "cupy" else Torch(place)
    tensors, settings = STORED[name]
    write(tmp_path, tensors, {"quantization_config": settings})
    weights, on_host = load_checkpoint(tmp_path, like=library.put(PLAIN)), load_checkpoint(tmp_path)
    for part, array in on_host[DOWN].state().items():
        assert_array_equal(library.get(weights[DOWN].state()[part]), array, strict=True)
    assert_array_equal(library.get(weights[ROUTER].data), PLAIN, strict=True)


def test_settings_may_lie_beside_the_config_and_activations_have_the_models_type(tmp_path):
    write(tmp_path, INT4_LAYER.gptq_v2(), {"torch_dtype": "bfloat16"})
    settings = {"bits": 4, "group_size": 64, "checkpoint_format": "gptq_v2"}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings), "utf-8-sig")
    assert load_checkpoint(tmp_path)[DOWN].a_dtype == "bf16"
    weight = load_checkpoint(tmp_path, a_dtype="fp16")[DOWN]
    assert_array_equal(weight.dequantise(), INT4_LAYER.matrix())


def test_gpt2_stores_its_layers_transposed(tmp_path):
    write(tmp_path, {}, {"model_type": "gpt2"}, others={"h.0.mlp.c_fc.weight": PLAIN})
    assert_array_equal(load_checkpoint(tmp_path)["h.0.mlp.c_fc"].data, PLAIN.T)


def test_a_layer_is_read_when_it_is_asked_for_and_is_not_kept(tmp_path):
    matrix = np.ones((512, 512), bfloat16)
    write(tmp_path, {}, {}, others={f"layers.{i}.weight": matrix for i in range(16)})
    tracemalloc.start()
    assert sum(weight.data.size for weight in load_checkpoint(tmp_path).values()) == 16 * 512**2
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1 <= peak_bytes / matrix.nbytes < 4


def test_configs_need_no_numpy_and_checkpoints_no_pytorch(tmp_path):
    program = (
        "import sys; from gemmtune_kernels.checkpoints.folder import load_checkpoint\n"
        "assert not {'numpy', 'cupy', 'cuda'} & set(sys.modules)\n"
        "assert len(dict(load_checkpoint(sys.argv[1]))) == 2 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, write_fp8(tmp_path)], check=True)


DAMAGE = {
    "cannot read .*model-1.safetensors": lambda shard: shard.write_bytes(shard.read_bytes()[:-1]),
    "No such file.*model-1.safetensors": lambda shard: shard.unlink(),
    "model-1.safetensors lacks": lambda shard: save_file({"other": PLAIN}, shard),
    "cannot read .*config.json": lambda shard: shard.with_name("config.json").write_text("{"),
    f"{DOWN}: without a quantisation": lambda shard: shard.with_name("config.json").write_text(
        "{}"
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_folder_is_refused_by_name(tmp_path, cause):
    DAMAGE[cause](write_fp8(tmp_path, shards=2) / "model-1.safetensors")
    with pytest.raises(InvalidProblem, match=cause):
        dict(load_checkpoint(tmp_path))


def test_a_file_that_is_replaced_is_not_read_at_its_old_offsets(tmp_path):
    weights = load_checkpoint(write_fp8(tmp_path))
    os.utime(tmp_path / "model-0.safetensors", (0, 0))
    assert DOWN in weights
    with pytest.raises(InvalidProblem, match="has changed since it was opened"):
        weights[DOWN]


@pytest.mark.parametrize(
    ("module", "name", "tensor"),
    [
        ("mlp.experts", "gate_up_proj", PLAIN[None]),
        ("block_sparse_moe.input_linear", "weight", PLAIN[None]),  # Granite
        ("mlp.output_linear", "weight", PLAIN[None]),  # JetMoE
        ("moe.up_proj", "weight", PLAIN[None]),  # Step
        ("ffn.experts.mlp", "w1", PLAIN),  # DBRX
    ],
)
def test_experts_in_one_tensor_are_not_passed_over_in_silence(tmp_path, module, name, tensor):
    write_fp8(tmp_path, others={f"{module}.{name}": tensor})
    with pytest.raises(InvalidProblem, match=f"{module}: {name} stack all experts"):
        dict(load_checkpoint(tmp_path))


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        {"quant_method": "modelopt_fp8", "quant_library": "modelopt", "quant_algo": "FP8"},
        {"quant_library": "modelopt", "quant_algo": "FP8"},
        {"quant_method": "fp8"},
    ],
)
def test_gpt2_layers_that_a_quantiser_has_converted_are_not_transposed_again(tmp_path, settings):
    layer = Fp8Layer(())
    tensors = {f"h.0.mlp.c_fc.{name}": tensor for name, tensor in layer.tensors().items()}
    tensors["h.0.attn.c_proj.weight"] = PLAIN
    config = {"model_type": "gpt2", "quantization_config": settings}
    weights = load_checkpoint(write(tmp_path, {}, config, others=tensors))
    assert_array_equal(weights["h.0.mlp.c_fc"].dequantise(), layer.matrix())
    by_modelopt = "quant_algo" in settings
    assert_array_equal(weights["h.0.attn.c_proj"].data, PLAIN if by_modelopt else PLAIN.T)


@pytest.mark.parametrize(
    ("method", "layer"),
    [
        ("exl3", {"trellis": np.ones((2, 2, 64), np.int16), "suh": PLAIN[0]}),
        ("aqlm", {"codes": np.ones((3, 4, 1), np.int16), "scales": PLAIN[0]}),
        ("quanto", {"weight._data": np.ones((3, 4), np.int8), "weight._scale": PLAIN[0]}),
        (
            "bitsandbytes",  # It may store its 4-bit codes as if they were bf16.
            {"weight": PLAIN.reshape(-1, 1), "weight.quant_state.nf4": np.ones(9, np.uint8)},
        ),
    ],
)
def test_layers_in_a_format_that_is_lacking_are_not_passed_over(tmp_path, method, layer):
    config = {"quantization_config": {"quant_method": method}}
    with pytest.raises(InvalidProblem, match=f"{DOWN}.*quantised as {method}"):
        load_checkpoint(write(tmp_path, layer, config))
    # Merging an adapter leaves plain weights under such a config.
    assert load_checkpoint(write(tmp_path, {"weight": PLAIN}, config)).keys() == {DOWN, ROUTER}


def test_an_index_that_an_earlier_save_left_behind_is_passed_over(tmp_path):
    write_fp8(tmp_path, shards=2)
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    save_file({f"{DOWN}.weight": PLAIN}, tmp_path / "model.safetensors")
    assert_array_equal(load_checkpoint(tmp_path)[DOWN].data, PLAIN)


def test_without_an_index_the_shards_names_show_that_one_is_missing(tmp_path):
    write(tmp_path, {}, {}, others={})
    save_file({f"{DOWN}.weight": PLAIN}, tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(InvalidProblem, match="only 1 of its 2 shards"):
        load_checkpoint(tmp_path)
    save_file({f"{DOWN}.bias": PLAIN[:, 0].copy()}, tmp_path / "model-00002-of-00002.safetensors")
    assert_array_equal(load_checkpoint(tmp_path)[DOWN].bias, PLAIN[:, 0])


def test_a_mask_of_integers_is_not_taken_for_a_layer_in_a_format_that_is_lacking(tmp_path):
    config = {"quantization_config": GPTQ | {"dynamic": {"+:.*up_proj": {"bits": 2}}}}
    mask = {"model.layers.0.attention.bias": np.ones((1, 1, 4, 4), np.uint8)}
    folder = write(tmp_path, INT4_LAYER.gptqmodel(), config, others=mask)
    assert load_checkpoint(folder).keys() == {DOWN}

"""vLLM loads each format from disk, we take its layers, and the model computes what it should."""

import re

import pytest

from tests.serving.checkpoints import RECIPES, WRONG_ROW
from tests.serving.judging import (
    assert_computes,
    left,
    table,
    token_errors,
)
from tests.serving.releases import IS_OLDEST, only_in_oldest


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[only_in_oldest] if "reordered" in name else []) for name in RECIPES],
)
def test_every_layer_is_taken_and_multiplies_as_the_checkpoint_says(name, checkpoint, cpu_server):
    model, server = checkpoint(name), cpu_server()
    server.start(model.folder)
    assert not left(server)
    assert server.separate_gates() == []
    assert server.loaded_bytes() < 1.04 * (model.folder / "model.safetensors").stat().st_size

    said = {layer: text for layer, text in table(server).items() if text.startswith("taken")}
    has_gates = IS_OLDEST or model.recipe.model != "phi3"  # transformers' Phi-3 has no SiluAndMul.
    for layer, text in said.items():
        stored = layer.replace("routed_experts", "0.down_proj")
        scheme = model.recipe.scheme_of(stored) or ("fp16" if model.recipe.is_fp16 else "bf16")
        assert text.startswith(f"taken: {scheme.partition('-')[0]}")
        is_gated = has_gates and layer.endswith(("gate_up_proj", "routed_experts"))
        assert ("gate fused" in text) == is_gated

    assert_computes(server, model)
    launches_of_experts = sum(layer.endswith("routed_experts") for layer in said)
    assert len(server.launched()) == len(said) + launches_of_experts
    assert server.kernels_waited_for() == 0


@pytest.mark.parametrize("name", ["llama-w4a16", "llama-fp8-tensor", "moe-fp8-block"])
def test_dummy_weights_are_taken(name, checkpoint, cpu_server):
    server = cpu_server()
    server.start(checkpoint(name).folder, load_format="dummy")
    assert not left(server)


def test_tokens_that_vllm_has_quantised_pass_through(checkpoint, cpu_server):
    server = cpu_server()
    server.start(checkpoint("llama-fp8-static").folder)
    for layer in ("self_attn.qkv_proj", "mlp.gate_up_proj", "mlp.down_proj"):
        plain, quantised = server.multiply_both_ways(f"model.layers.0.{layer}")
        assert abs(plain).mean() > 0.01
        assert abs(plain - quantised).max() <= abs(plain).max() / 100


def test_a_drafter_is_taken_with_its_target(checkpoint, cpu_server):
    model, server = checkpoint("llama"), cpu_server()
    drafter = {"model": str(checkpoint("llama-w4a16").folder), "num_speculative_tokens": 2}
    server.start(model.folder, speculative_config=drafter | {"method": "draft_model"})
    for row in (r"model\S+down_proj +2  taken: bf16", r"drafter\S+down_proj +2  taken: w4a16"):
        assert re.search(f"(?m)^  {row}", server.log())
    assert "left:" not in server.log()
    assert_computes(server, model)


@only_in_oldest
def test_a_whole_engine_serves_mixed_batches(checkpoint, cpu_server):
    model, server = checkpoint("moe-w4a16"), cpu_server(VLLM_ENABLE_V1_MULTIPROCESSING="0")
    for errors in token_errors(model, server.serve(model.folder)):
        assert errors.mean() < model.recipe.rounding_error
        assert errors.max() < WRONG_ROW
    assert "left:" not in server.log()

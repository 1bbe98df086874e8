"""SGLang loads each format from disk, we take its layers, and it computes what it should."""

from importlib import metadata

import pytest

from gemmtune._engines.servers import SGLANG
from tests.serving.checkpoints import WRONG_ROW
from tests.serving.judging import left, table, token_errors
from tests.serving.requests import requests
from tests.serving.sglang.judging import FEW_REQUESTS, assert_serves
from tests.serving.sglang.recipes import GEMMAS, OPTIONS, RECIPES

SCHEDULER_BYTES = 1 << 19


@pytest.mark.parametrize("name", RECIPES)
def test_every_layer_is_taken_and_multiplies_as_the_checkpoint_says(name, checkpoint, cpu_server):
    model, server = checkpoint(name), cpu_server()
    server.start(model.folder, **OPTIONS.get(name, {}))
    assert not left(server)
    assert server.separate_gates() == []
    stored_bytes = (model.folder / "model.safetensors").stat().st_size
    assert server.weight_bytes() < 1.04 * stored_bytes + SCHEDULER_BYTES

    said = {layer: text for layer, text in table(server).items() if text.startswith("taken")}
    for layer, text in said.items():
        stored = f"{layer}.0.down_proj" if layer.endswith("experts") else layer
        scheme = model.recipe.scheme_of(stored) or ("fp16" if model.recipe.is_fp16 else "bf16")
        assert text.startswith(f"taken: {scheme.partition('-')[0]}")
        assert ("gate fused" in text) == layer.endswith(("gate_up_proj", "experts"))

    server.serve([([3], 2)])
    launches_of_experts = sum(layer.endswith("experts") for layer in said)
    assert len(server.launched()) == 2 * (len(said) + launches_of_experts)
    assert_serves(server, model)
    assert server.kernels_waited_for() == 0


@pytest.mark.parametrize("name", GEMMAS)
def test_a_gated_gelu_moves_into_the_gemm(name, checkpoint, cpu_server):
    model, server, stock = checkpoint(GEMMAS[name]), cpu_server(), cpu_server(GEMMTUNE_ENABLE="0")
    for each in (server, stock):
        each.start(model.folder)
    assert table(server)["model.layers.0.mlp.gate_up_proj"] == "taken: bf16, gate fused"
    ours, theirs = (token_errors(model, each.serve(FEW_REQUESTS)) for each in (server, stock))
    assert theirs.prompt.mean() < WRONG_ROW / 4
    assert ours.prompt.mean() < 1.5 * theirs.prompt.mean()


def test_a_model_that_only_renames_llama_is_taken(checkpoint, cpu_server):
    model, server = checkpoint("llama-w4a16"), cpu_server()
    server.start(
        model.folder, json_model_override_args='{"architectures": ["InternLM3ForCausalLM"]}'
    )
    assert "type=InternLM3ForCausalLM" in server.log()
    assert not left(server)
    assert_serves(server, model)


@pytest.mark.parametrize("runner", ["triton_kernel", "marlin"])
def test_gpt_oss_is_taken_however_sglang_pads_and_routes_it(runner, checkpoint, cpu_server):
    if runner == "triton_kernel" and metadata.version("sglang") == SGLANG.versions[-1]:
        pytest.skip("the newest release has no such runner")
    model, server = checkpoint("gpt-oss"), cpu_server()
    server.start(model.folder, moe_runner_backend=runner, **OPTIONS["gpt-oss"])
    assert not left(server)
    assert server.routers_formats() == {"STANDARD"}
    assert_serves(server, model)


def test_nvfp4_tokens_are_not_quantised_for_a_layer_that_was_taken(checkpoint, cpu_server):
    """With this backend, the newest release does that in place of the activation."""
    model, server = checkpoint("modelopt-nvfp4"), cpu_server()
    server.start(model.folder, fp4_gemm_runner_backend="flashinfer_cutlass")
    assert not left(server)
    assert_serves(server, model)


def test_dummy_weights_are_taken(checkpoint, cpu_server):
    server = cpu_server()
    server.start(checkpoint("moe-fp8-block").folder, load_format="dummy")
    assert not left(server)


def test_prefill_mixes_with_decode(checkpoint, cpu_server):
    model, server = checkpoint("moe-w4a16"), cpu_server()
    server.start(model.folder)
    assert_serves(server, model, requests(model.folder))

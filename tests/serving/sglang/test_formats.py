"""SGLang loads each format from disk, we take its layers, and it computes what it should."""

import pytest

from tests.serving.checkpoints import WRONG_ROW
from tests.serving.judging import left, table, token_errors
from tests.serving.requests import requests
from tests.serving.sglang.judging import FEW_REQUESTS, assert_serves
from tests.serving.sglang.recipes import GEMMAS, RECIPES

SCHEDULER_BYTES = 1 << 19


@pytest.mark.parametrize("name", RECIPES)
def test_every_layer_is_taken_and_multiplies_as_the_checkpoint_says(name, checkpoint, cpu_server):
    model, server = checkpoint(name), cpu_server()
    server.start(model.folder)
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


def test_dummy_weights_are_taken(checkpoint, cpu_server):
    server = cpu_server()
    server.start(checkpoint("moe-fp8-block").folder, load_format="dummy")
    assert not left(server)


def test_prefill_mixes_with_decode(checkpoint, cpu_server):
    model, server = checkpoint("moe-w4a16"), cpu_server()
    server.start(model.folder)
    assert_serves(server, model, requests(model.folder))

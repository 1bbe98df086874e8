"""What we cannot be sure of stays as SGLang has it, and the table says why."""

import json
from dataclasses import replace
from importlib import metadata

import pytest

from tests.serving.checkpoints import RECIPES, Recipe
from tests.serving.judging import left
from tests.serving.sglang import recipes
from tests.serving.sglang.judging import assert_serves

METHODS = "sglang.srt.layers.quantization"
LORA = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["o_proj"]}


@pytest.mark.parametrize(
    ("card", "options", "reason"),
    [
        ("h100", LORA, "LoRA adapters wrap it (--enable-lora)"),
        ("h100", {"dtype": "float32"}, "not a 16-bit type"),
        ("a100", {}, "no kernels tuned for sm_80"),
    ],
    ids=["lora", "fp32", "a100"],
)
def test_every_layer_is_left(card, options, reason, checkpoint, cpu_server):
    server = cpu_server(card=card)
    runner = "sglang.srt.model_executor.model_runner.ModelRunner"
    server.patch("setattr", f"{runner}.init_lora_manager", dict)  # Adapters need a real card.
    server.start(checkpoint("llama").folder, **options)
    assert set(server.owners().values()) == {"sglang"}
    assert len(server.separate_gates()) == 2
    rows = [line for line in server.log().splitlines() if "  left: " in line]
    assert len(rows) == 5
    assert all(reason in row for row in rows)


def test_a_model_that_is_not_known_is_left_whole(checkpoint, cpu_server):
    model, server = checkpoint("llama"), cpu_server()
    server.patch("setattr", "sglang.srt.models.llama.LlamaForCausalLM.__module__", "elsewhere")
    server.start(model.folder)
    assert set(left(server)) == set(server.owners())
    assert all("does not know how LlamaForCausalLM" in text for text in left(server).values())
    assert_serves(server, model)


def test_a_head_that_is_tied_to_the_embedding_is_left(checkpoint, cpu_server):
    model = checkpoint(replace(RECIPES["qwen2-awq"], settings={"tie_word_embeddings": True}))
    server = cpu_server()
    server.start(model.folder)
    assert list(left(server)) == ["lm_head"]
    assert "tied" in left(server)["lm_head"]
    assert_serves(server, model)


def test_a_layer_whose_scales_were_not_loaded_is_left(checkpoint, cpu_server):
    """SGLang's Llama renames `weight_scale_inv`, and then finds no parameter of the new name."""
    server = cpu_server()
    server.start(checkpoint(RECIPES["llama-fp8-block"]).folder)
    assert set(left(server)) == set(server.owners()) - {"lm_head"}
    assert all("did not load its scales" in text for text in left(server).values())
    assert len(server.separate_gates()) == 2


def test_a_head_in_fp32_is_left(checkpoint, cpu_server):
    server = cpu_server()
    server.start(checkpoint("llama").folder, enable_fp32_lm_head=True)
    assert left(server) == {"lm_head": "left: logits are wanted in another type than the model's"}


def test_experts_laid_out_for_another_runner_are_left(checkpoint, cpu_server):
    server = cpu_server()
    server.start(checkpoint("moe").folder, moe_runner_backend="flashinfer_cutlass")
    assert set(left(server)) == {f"model.layers.{layer}.mlp.experts" for layer in (0, 1)}
    assert all("--moe-runner-backend flashinfer_cutlass" in text for text in left(server).values())


def start_without_repacking(server, method, folder, **options):
    """SGLang's own needs a real card."""
    server.patch("setattr", f"{METHODS}.{method}.process_weights_after_loading", id)
    server.start(folder, **options)


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (replace(recipes.RECIPES["gpt-oss"], settings={"swiglu_limit": 5.0}), "its activation"),
        (replace(recipes.RECIPES["gpt-oss"], writer=None, schemes={}), "takes biases only"),
        (
            Recipe("qwen3_moe", recipes.CompressedTensors, {recipes.EXPERTS: "mxfp4"}),
            "did not load its weights",
        ),
    ],
    ids=["other-clamp", "gpt-oss-bf16", "compressed-mxfp4"],
)
def test_experts_that_differ_from_gpt_osss_are_left(recipe, reason, checkpoint, cpu_server):
    server, folder = cpu_server(), checkpoint(recipe).folder
    start_without_repacking(server, "mxfp4.Mxfp4MoEMethod", folder, **recipes.OPTIONS["gpt-oss"])
    assert set(left(server)) == {f"model.layers.{layer}.mlp.experts" for layer in (0, 1)}
    assert all(reason in text for text in left(server).values())


def test_nvfp4_whose_tokens_are_scaled_for_awq_is_left(checkpoint, cpu_server):
    server, folder = cpu_server(), checkpoint(RECIPES["modelopt-nvfp4"]).folder
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["quant_algo"] = "NVFP4_AWQ"
    (folder / "config.json").write_text(json.dumps(config))
    start_without_repacking(server, "modelopt_quant.ModelOptFp4LinearMethod", folder)
    assert set(left(server)) == set(server.owners()) - {"lm_head"}
    assert all("scaled for AWQ" in text for text in left(server).values())


@pytest.mark.skipif(metadata.version("sglang") != "0.5.23", reason="only that release lacks them")
def test_merged_nvfp4_that_lacks_global_scales_is_left(checkpoint, cpu_server):
    server, folder = cpu_server(), checkpoint(RECIPES["merged-on-disk-nvfp4"]).folder
    start_without_repacking(server, "modelopt_quant.ModelOptNvFp4A16LinearMethod", folder)
    assert {name.rpartition(".")[2] for name in left(server)} == {"qkv_proj", "gate_up_proj"}
    assert all("may not have loaded them all" in text for text in left(server).values())

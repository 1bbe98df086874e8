"""Switching the plug-in on and off, and what it refuses."""

import pytest
from safetensors.torch import load_file

from gemmtune import InvalidOption
from gemmtune._engines.servers import VLLM
from tests.serving.checkpoints import Recipe
from tests.serving.formats import CompressedTensors
from tests.serving.judging import assert_computes
from tests.serving.releases import not_in_oldest


def test_off_means_off(checkpoint, cpu_server):
    model, server = checkpoint("llama"), cpu_server(GEMMTUNE_ENABLE="")
    before = server.imported()
    server.start(model.folder)
    ours = {name for name in server.imported() - before if name.startswith("gemmtune")}
    assert ours == {"gemmtune_plugins"}
    assert "gemmtune" not in before
    assert set(server.owners().values()) == {"vllm"}
    assert_computes(server, model)
    assert server.launched() == []
    assert server.log() == ""


_BALANCED = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True}
_BALANCED["eplb_config"] = {"use_async": False}


@pytest.mark.parametrize(
    ("feature", "options"),
    [
        ("sleep mode", {"enable_sleep_mode": True}),
        ("weight transfer", {"weight_transfer_config": {"backend": "nccl"}}),
        ("elastic expert parallelism", {"enable_elastic_ep": True, **_BALANCED}),
        pytest.param("model sharing", {"model_share_config": {}}, marks=not_in_oldest),
    ],
    ids=["sleep", "transfer", "elastic", "sharing"],
)
def test_a_feature_is_refused_at_start_up_by_name(feature, options, checkpoint, cpu_server):
    with pytest.raises(InvalidOption, match=f"does not work with {feature}"):
        cpu_server().start(checkpoint("moe").folder, **options)


def test_calls_that_need_stocks_weights_are_refused_and_harm_nothing(checkpoint, cpu_server):
    model, server = checkpoint("qwen2-awq"), cpu_server()
    server.start(model.folder)
    calls = ("reload_weights", "reset_weights", "save_sharded_state", "save_tensorized_model")
    assert f"refused when called: {', '.join(calls)}" in server.log()
    for call in calls:
        with pytest.raises(InvalidOption, match=call):
            server.call(call)
    assert_computes(server, model)


def test_weights_are_reloaded_where_no_layer_was_taken(checkpoint, cpu_server):
    model, server = checkpoint("llama"), cpu_server(card="a100")
    server.start(model.folder, load_format="dummy")
    assert "refused" not in server.log()
    weights = load_file(model.folder / "model.safetensors")
    server.call("reload_weights", weights_iterator=list(weights.items()))
    assert_computes(server, model)


def test_a_stage_that_took_no_layer_refuses_with_the_others(checkpoint, cpu_server):
    model = checkpoint(Recipe("llama", CompressedTensors, {r".*layers\.0.*_proj$": "int8-zeros"}))
    server = cpu_server(ranks=2)
    server.start(model.folder, pipeline_parallel_size=2)
    assert "taken:" not in server.log()
    assert "refused when called: reload_weights" in server.log()


@pytest.mark.parametrize(
    "hook",
    [
        "vllm.v1.worker.worker_base.WorkerWrapperBase.init_device",
        "vllm.model_executor.model_loader.base_loader.process_weights_after_loading",
        "vllm.model_executor.layers.fused_moe.routed_experts.RoutedExperts.expert_map",
    ],
)
def test_a_missing_hook_stops_start_up_and_names_what_works(hook, checkpoint, cpu_server):
    server = cpu_server()
    server.remove(hook)
    with pytest.raises(InvalidOption, match=f"not as gemmtune expects.*{VLLM.versions[0]}"):
        server.start(checkpoint("moe").folder)

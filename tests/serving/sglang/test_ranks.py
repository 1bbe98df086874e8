"""Two ranks, each with its shard, compute the whole model."""

import pytest

from tests.serving.judging import left
from tests.serving.sglang.judging import assert_serves
from tests.serving.sglang.recipes import OPTIONS

DENSE = ("qwen2-awq", "llama-gptq", "llama-w4a16", "qwen2-fp8", "biases", "modelopt-nvfp4")
EXPERTS = ("shared-fp8", "moe-w4a16", "moe-awq", "moe-fp8-static")
EXPERTS += ("moe-modelopt-nvfp4", "moe-w4a8", "moe-int8", "gpt-oss")


@pytest.mark.parametrize(
    ("name", "ep"), [(name, 1) for name in DENSE + EXPERTS] + [(name, 2) for name in EXPERTS]
)
def test_shards_multiply_as_the_whole_does(name, ep, checkpoint, cpu_server):
    model, server = checkpoint(name), cpu_server()
    server.start(model.folder, tp_size=2, ep_size=ep, **OPTIONS.get(name, {}))
    assert not left(server)
    first, second = server.on_every_rank("owners")
    assert first == second
    assert_serves(server, model)

    groups = {problem.groups for problem in server.launched() if problem.groups}
    assert groups == (set() if name in DENSE else {8 // ep})
    assert server.log().count("ready in") == 1


def test_gptq_experts_whose_columns_are_divided_are_left(checkpoint, cpu_server):
    server, method = cpu_server(), "sglang.srt.layers.quantization.gptq.gptq.GPTQMarlinMoEMethod"
    server.patch("setattr", f"{method}.process_weights_after_loading", id)  # It needs a real card.
    server.start(checkpoint("moe-gptq").folder, tp_size=2)
    assert set(left(server)) == {f"model.layers.{layer}.mlp.experts" for layer in (0, 1)}


def test_each_stage_of_a_pipeline_takes_its_own_layers(checkpoint, cpu_server):
    model, server = checkpoint("qwen2-awq"), cpu_server()
    server.start(model.folder, pp_size=2, enable_mixed_chunk=False)
    assert_serves(server, model)
    first, second = server.on_every_rank("owners")
    assert {*first.values(), *second.values()} == {"gemmtune"}

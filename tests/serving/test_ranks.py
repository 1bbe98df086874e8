"""Two ranks, each with its shard, compute the whole model."""

import pytest

from tests.serving.judging import assert_computes, left
from tests.serving.releases import only_in_oldest

DENSE = ("qwen2-fp16", "qwen2-awq", "llama-gptq", "llama-w4a16", "qwen2-fp8", "llama-fp8-static")
DENSE += ("biases", "odd-sizes", "merged-on-disk", "head-w4a16", "fp4", "8-bit", "modelopt-nvfp4")
EXPERTS = ("shared", "shared-fp8", "moe-w4a16-zeros", "moe-awq", "moe-gptq", "moe-fp8-static")
EXPERTS += ("moe-fp4", "moe-8-bit", "moe-modelopt-nvfp4", "gpt-oss")


@pytest.mark.parametrize(
    ("name", "split"),
    [(name, "tensors") for name in DENSE + EXPERTS] + [(name, "experts") for name in EXPERTS],
)
def test_shards_multiply_as_the_whole_does(name, split, checkpoint, cpu_server):
    model, server = checkpoint(name), cpu_server(ranks=2)
    server.start(model.folder, tensor_parallel_size=2, enable_expert_parallel=split == "experts")
    assert not left(server)
    first, second = server.on_every_rank("owners")
    assert first == second
    assert_computes(server, model)

    groups = {problem.groups for problem in server.launched() if problem.groups}
    assert groups == (set() if name in DENSE else {4 if split == "experts" else 8})
    assert server.on_every_rank("log")[1] == ""


@pytest.mark.parametrize("split", ["tensors", "experts"])
def test_experts_that_divide_awkwardly(split, checkpoint, cpu_server):
    model, server = checkpoint("moe-odd-sizes"), cpu_server(ranks=2)
    server.start(model.folder, tensor_parallel_size=2, enable_expert_parallel=split == "experts")
    assert not left(server)
    assert_computes(server, model)


@only_in_oldest
def test_groups_in_activation_order_that_span_the_ranks_are_left(checkpoint, cpu_server):
    server = cpu_server(ranks=2)
    server.start(checkpoint("reordered").folder, tensor_parallel_size=2)
    assert {name.rpartition(".")[2] for name in left(server)} == {"o_proj", "down_proj"}
    assert all("span the ranks" in reason for reason in left(server).values())


def test_each_stage_of_a_pipeline_takes_its_own_layers(checkpoint, cpu_server):
    server = cpu_server(ranks=2)
    server.start(checkpoint("qwen2-awq").folder, pipeline_parallel_size=2)
    first, second = server.on_every_rank("owners")
    assert {*first.values(), *second.values()} == {"gemmtune"}
    assert (len(first), len(second)) == (4, 5)

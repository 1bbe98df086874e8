"""`gemmtune shapes --for sglang` lists what the plug-in launches."""

import pytest

from gemmtune_server.workloads import Integration, Options, read_workloads
from tests.serving.sglang.recipes import OPTIONS

UNSHARDED = ("qwen2-fp8", "odd-sizes", "8-bit", "shared-fp8", "moe-w4a16", "mixtral")
UNSHARDED += ("moe-modelopt-nvfp4", "moe-w4a8", "moe-int8", "mxfp4", "ministral3")


@pytest.mark.parametrize(
    ("name", "tp", "ep"),
    [("biases", 2, 1), ("shared", 2, 2), ("gpt-oss", 2, 1), *((name, 1, 1) for name in UNSHARDED)],
)
def test_the_list_is_what_is_launched(name, tp, ep, checkpoint, cpu_server):
    model, server = checkpoint(name), cpu_server()
    server.start(model.folder, tp_size=tp, ep_size=ep, **OPTIONS.get(name, {}))
    server.serve([([3], 1)])
    launched = {problem for problems in server.on_every_rank("launched") for problem in problems}

    options = Options(
        m=(1,), integration=Integration.SGLANG, tensor_parallel=tp, expert_parallel=ep
    )
    assert launched == read_workloads([str(model.folder)], options).layers.keys()

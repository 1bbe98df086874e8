"""Importing this makes vLLM believe that it has H100s, whose tensors lie on the CPU.

vLLM then chooses the methods and kernels that it would on that card, and loads and shards a
checkpoint as it would there. It changes the process for good, so pytest's own never imports it.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import torch

from tests.serving import fake_cuda

_OLD_RUNNER, _NEW_RUNNER = "vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.gpu.model_runner"
_JETSON_MARK = "/etc/nv_tegra_release"
_GLOO_COMMUNICATOR = (
    "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
)


def _fake_platform():
    # On a Jetson, vLLM takes CUDA for granted and asks PyTorch about the card, not NVML.
    is_file = os.path.isfile
    with mock.patch("os.path.isfile", lambda path: path == _JETSON_MARK or is_file(path)):
        from vllm.platforms import current_platform
    from vllm.utils import platform_utils, torch_utils

    platform = type(current_platform)
    platform.device_type = platform.device_name = "cpu"
    platform.dispatch_key, platform.dist_backend = "CPU", "gloo"
    for name, answer in {
        "device_count": 2,
        "get_current_memory_usage": 0,
        "get_device_communicator_cls": _GLOO_COMMUNICATOR,
        "is_cumem_allocator_available": True,
        "is_pin_memory_available": False,
    }.items():
        setattr(platform, name, staticmethod(lambda *_, answer=answer: answer))
    torch_utils.PIN_MEMORY = False
    platform_utils.is_pin_memory_available.cache_clear()


def _prefer_pytorch_ops():
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.model_executor.custom_op import CustomOp
    from vllm.platforms import current_platform

    native = IrOpPriorityConfig.with_default(["native"])
    type(current_platform).get_default_ir_op_priority = staticmethod(lambda config: native)
    CustomOp.enabled = classmethod(lambda cls: False)


def _fake_worker():
    from vllm.model_executor.models import registry
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.workspace import init_workspace_manager

    # The old runner, where there is one, needs no Triton to put a batch together.
    runners = import_module(_OLD_RUNNER if find_spec(_OLD_RUNNER) else _NEW_RUNNER)
    if runners.__name__ == _OLD_RUNNER:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"

    def init_device(worker):
        worker.device, config = torch.device("cpu"), worker.vllm_config
        gpu_worker.init_worker_distributed_environment(
            config, worker.rank, worker.distributed_init_method, worker.local_rank, "gloo"
        )
        init_workspace_manager(worker.device, 1)
        worker.init_snapshot = SimpleNamespace(free_memory=0)
        worker.model_runner = runners.GPUModelRunner(config, worker.device)

    gpu_worker.Worker.init_device = init_device
    registry._run_in_subprocess = lambda inspect: inspect()  # A new process would find no card.


os.environ.update(
    CUDA_VISIBLE_DEVICES="",  # So vLLM keeps Triton, though that finds no driver.
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    TORCHINDUCTOR_COMPILE_THREADS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
)
fake_cuda.stub_driver()
fake_cuda.fake_card()
_fake_platform()
_prefer_pytorch_ops()
_fake_worker()

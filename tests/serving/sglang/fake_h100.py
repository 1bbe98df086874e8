"""Importing this makes SGLang believe that it has H100s, whose tensors lie on the CPU.

It chooses the methods that it would on that card, and runs on its device "cpu" with PyTorch's ops.
It changes the process for good, so pytest's own never imports it.
"""

import os
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton

from tests.serving import fake_cuda

_USED_MODELS = ("llama", "mistral", "mixtral", "qwen", "gemma2", "gemma3_causal", "utils")
_USED_MODELS += ("gpt_oss", "ministral3")


def _fake_cuda():
    fake_cuda.stub_driver()
    fake_cuda.fake_card()
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 2
    torch.cuda.mem_get_info = lambda *_: (80 << 30, 80 << 30)
    for name in ("_lazy_init", "current_device", "empty_cache", "set_device", "synchronize"):
        setattr(torch.cuda, name, lambda *_: 0)
    torch.cuda.max_memory_allocated = lambda *_: 0
    driver = mock.MagicMock()
    driver.get_current_target.return_value = SimpleNamespace(backend="cuda", arch=90, warp_size=32)
    triton.runtime.driver.set_active(driver)


def _skip_other_models():
    """SGLang imports every one that it has."""
    models = Path(import_module("sglang").__file__).parent / "srt" / "models"
    unused = (each.stem for each in models.glob("*.py") if not each.stem.startswith(_USED_MODELS))
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)


def _fake_runner():
    from sglang.srt.distributed import bootstrap
    from sglang.srt.model_executor.model_runner import ModelRunner

    bootstrap._init_cpu_threads_env = lambda **_: None
    ModelRunner.init_threads_binding = lambda runner: setattr(runner, "local_omp_cpuid", None)


os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    SGLANG_ENABLE_JIT_DEEPGEMM="0",
    SGLANG_HOST_IP="127.0.0.1",
    SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1",
    TORCHDYNAMO_DISABLE="1",
)
_fake_cuda()
_skip_other_models()
_fake_runner()

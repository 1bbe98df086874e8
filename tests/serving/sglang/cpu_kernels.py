"""SGLang's GPU kernels that a model needs around its linears, in PyTorch."""

import sys

import torch

from tests.serving.sglang import fake_h100  # noqa: F401

# isort: split
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.managers import scheduler  # noqa: F401
from sglang.srt.model_executor import forward_batch_info
from sglang.srt.models import gpt_oss, qwen2_moe, qwen3_moe
from sglang.srt.platforms import current_platform
from sglang.srt.utils import numa_utils

_WITH_PLAIN_PATHS = ("managers", "mem_cache", "layers.sampler", "layers.moe.topk", "models.utils")


def _with_gloo_alone(init):
    off = {"use_pynccl": False, "use_custom_allreduce": False}
    return lambda group, *arguments, **options: init(group, *arguments, **options | off)


def _without_sinks(attend):
    """Those of our checkpoints weigh nothing."""
    return lambda *arguments, sinks=None, **options: attend(*arguments, **options)


def _add_shared_expert(x, gate, shared, routed):
    routed += (x @ gate).sigmoid()[:, None] * shared


for name, module in list(sys.modules.items()):
    if name.removeprefix("sglang.srt.").startswith(_WITH_PLAIN_PATHS):
        module._is_cuda = False
_, _Op, *_ = SiluAndMul.__mro__
_Op.forward = lambda op, *arguments, **options: op.forward_native(*arguments, **options)
RotaryEmbedding.can_fuse_kv_store = lambda *_: False
forward_batch_info.clamp_position = lambda lengths: (lengths - 1).clamp(min=0).to(torch.int64)
parallel_state.is_cuda_alike = lambda: False
parallel_state.GroupCoordinator.__init__ = _with_gloo_alone(
    parallel_state.GroupCoordinator.__init__
)
qwen3_moe.enable_fused_set_kv_buffer = gpt_oss.enable_fused_set_kv_buffer = lambda *_: False
for name in ("forward_extend", "forward_decode"):
    setattr(TorchNativeAttnBackend, name, _without_sinks(getattr(TorchNativeAttnBackend, name)))
torch.Tensor.cuda = lambda tensor, *_, **__: tensor
qwen2_moe.fused_gate_sigmoid_mul_add = _add_shared_expert
numa_utils.init_threads_binding = lambda *_, **__: None
parallel_state.is_shm_available = lambda *_: False
type(current_platform).is_pin_memory_available = lambda *_, **__: False

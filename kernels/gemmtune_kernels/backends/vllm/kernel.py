"""What each of vLLM's kernels must say about itself, and the tensors that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, final

from gemmtune_kernels.formats.fp4 import Fp4Format
from gemmtune_kernels.formats.integers import IntegerFormat
from gemmtune_kernels.formats.mxfp4 import MXFP4
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.values.layout import MAX_ALIGNMENT_BYTES, Activation, Striding
from gemmtune_kernels.values.spec import LaunchSpec

Tensor = Any

_TORCH_TYPES = {
    Element.U4: "uint8",
    Element.E2M1: "uint8",
    Element.I8: "int8",
    Element.E4M3: "float8_e4m3fn",
    Element.BF16: "bfloat16",
    Element.FP16: "float16",
    Element.FP32: "float32",
}


class Weight(NamedTuple):
    """As a checkpoint holds it. Experts add a first axis.

    All of gate comes before all of up, except that for `clamped_swiglu` their rows alternate.
    """

    data: Tensor
    """[n, k], or for 4 bits [n, k / 2] bytes with the first of each two codes in the low half."""
    scales: Tensor | None = None
    """Laid over [n, k]. The zero point of integers that have one is 8, or 128."""
    bias: Tensor | None = None
    outer_scales: Tensor | None = None
    """They multiply the other scales. NVFP4 has one for the matrix, as fp32 [1]."""


class Tokens(NamedTuple):
    data: Tensor
    scales: Tensor | None = None
    topk_ids: Tensor | None = None
    """Each token's experts, as int32 [tokens, top_k]. The output has a row for each of these."""


Gemm = Callable[[Weight], Tensor]
"""Queues a product on PyTorch's current stream, and returns it as [m, n], before any activation.

If `repack` has padded the weight, the columns of that padding may follow those of D.
"""


class VllmKernel(ABC):
    """Only `repack` and `bind` import vLLM. They call what its own layers call."""

    name: str

    @property
    def spec(self) -> LaunchSpec:
        return LaunchSpec(self.name, version=1)

    @final
    def can_run(self, problem: Problem, device: DeviceClass) -> bool:
        return _is_a_layer(problem) and self.takes(problem, device)

    @abstractmethod
    def takes(self, problem: Problem, device: DeviceClass) -> bool:
        """Whether it has the format and the sizes of this layer."""

    def repack(self, problem: Problem, weight: Weight) -> Weight:
        """What vLLM does to a weight once it is loaded."""
        return weight

    @abstractmethod
    def bind(self, problem: Problem, tokens: Tokens) -> Gemm:
        """Whatever is not a part of the problem, such as sorting tokens by expert, is done here."""


def torch_type(element: Element) -> Any:
    return getattr(import_module("torch"), _TORCH_TYPES[element])


def weight_types(problem: Problem) -> list[Any]:
    """Those of a `Weight`'s tensors."""
    p, scales = problem, Element.FP32
    if isinstance(p.format, IntegerFormat):
        scales = p.format.scale_element(p.a_dtype)
    types = [torch_type(each) for each in (p.format.element, scales, p.out_dtype, Element.FP32)]
    if isinstance(p.format, Fp4Format):
        types[1] = import_module("torch").uint8 if p.format is MXFP4 else torch_type(Element.E4M3)
    return types


def scalar_type(name: str) -> Any:
    return getattr(import_module("vllm.scalar_type").scalar_types, name)


def custom_ops() -> Any:
    return import_module("vllm._custom_ops")


def _is_a_layer(p: Problem) -> bool:
    """Whether vLLM has a layer that computes this. Its experts store 16 bits even for fp32."""
    is_gpt_oss = p.format is MXFP4 and p.groups > 0
    return (
        p.k > 0
        and p.batch == 1
        and p.linear_orders
        and min(p.a_alignment, p.b_alignment, p.d_alignment) == MAX_ALIGNMENT_BYTES
        and Striding.TABLE not in (p.a_striding, p.b_striding)
        and (p.activation is Activation.NONE or p.gated)
        and (p.activation is not Activation.CLAMPED_SWIGLU or is_gpt_oss)
        and not (p.reads_c or p.channel_scale or p.batch_invariant)
        and (p.out_dtype in HALF_ELEMENTS or p.groups > 0)
    )

"""One of vLLM's kernels with its operands, as PyTorch tensors, ready to be launched in a race."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from importlib import import_module
from typing import Any

from gemmtune_kernels.backends.vllm.kernel import (
    Tensor,
    Tokens,
    VllmKernel,
    Weight,
    custom_ops,
    torch_type,
    weight_types,
)
from gemmtune_kernels.formats.matrices import Array, array_module
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.errors import CudaError
from gemmtune_kernels.values.layout import Activation

_LONGEST_REASON = 500
_GATES = {
    Activation.GATED_SILU: "silu_and_mul",
    Activation.GATED_GELU: "gelu_tanh_and_mul",
    Activation.CLAMPED_SWIGLU: "swigluoai_and_mul",
}


class VllmLayer:
    """It owns copies of its operands, which come as CuPy's or NumPy's arrays of bits.

    It is made on the default stream. Whatever goes wrong in vLLM or PyTorch is a `CudaError`.

    Args:
        batches: The tokens of each routing.
        copies: How many copies of the repacked weight to keep.
    """

    def __init__(
        self,
        kernel: VllmKernel,
        problem: Problem,
        weight: Weight,
        batches: Sequence[Tokens],
        copies: int,
    ) -> None:
        self._problem = p = problem
        # vLLM's logger keeps the stream that is stdout when it is imported, and stdout is ours.
        with _reported(), redirect_stdout(sys.stderr):
            self._torch = torch = import_module("torch")
            custom_ops()
            first = kernel.repack(p, Weight(*map(_tensor, weight, weight_types(p))))
            self._weights = [first, *(Weight(*map(_clone, first)) for _ in range(copies - 1))]
            types = (torch_type(p.a_dtype), torch.float32, torch.int32)
            self._gemms = [kernel.bind(p, Tokens(*map(_tensor, each, types))) for each in batches]

    def launch(self, batch: int, copy: int, stream: int) -> Tensor:
        """Queue the layer, and return the bytes of its output.

        The first launch may compile. Outputs and scratch come from PyTorch's cache for the stream,
        so a graph that captures a launch must run on that stream, and before `release_memory`.
        """
        p, torch = self._problem, self._torch
        with _reported(), self._on(stream):
            output = self._gemms[batch](self._weights[copy])
            if p.gated:
                product, output = output, output.new_empty((p.m, output.shape[1] // 2))
                getattr(torch.ops._C, _GATES[p.activation])(output, product)
            return output.view(torch.uint8)

    def _on(self, stream: int) -> AbstractContextManager[Any]:
        cuda = self._torch.cuda
        on_stream: AbstractContextManager[Any] = cuda.stream(cuda.ExternalStream(stream))
        return on_stream


def release_memory() -> None:
    """Give back what PyTorch has cached, which CuPy could not otherwise use."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # These are private calls of another package, and raise anything.
        words = " ".join(str(error).split())[:_LONGEST_REASON]
        raise CudaError(f"vLLM failed with {type(error).__name__}: {words}") from error


def _tensor(bits: Array | None, dtype: Any) -> Tensor | None:
    if bits is None:
        return None
    raw = array_module(bits).ascontiguousarray(bits).reshape(-1).view("uint8")
    return import_module("torch").from_dlpack(raw).clone().view(dtype).view(bits.shape)


def _clone(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()

"""vLLM's kernels, on the operands that ours get. Only a contender that needs vLLM imports it."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.operands import Mxfp4, Rotation, Routing
from benchmarks.kernels.timing import Contender
from gemmtune import Int8Weight
from gemmtune_kernels.backends.vllm.experts import MarlinExperts
from gemmtune_kernels.backends.vllm.kernel import Tokens, Weight, custom_ops


def cutlass_int8(x: Tensor, copies: Sequence[Int8Weight], expected: Tensor) -> Contender:
    """The two launches of vLLM's int8 layer."""
    ops = _ops()

    def launch(w: Int8Weight) -> Any:
        codes, scales, _ = ops.scaled_int8_quant(x)
        return ops.cutlass_scaled_mm(codes, w.data.T, scales, w.scales, x.dtype)

    return Contender(launch, copies, expected)


def cutlass_int8_alone(x: Tensor, copies: Sequence[Int8Weight], expected: Tensor) -> Contender:
    ops = _ops()
    codes, scales, _ = ops.scaled_int8_quant(x)
    return Contender(
        lambda w: ops.cutlass_scaled_mm(codes, w.data.T, scales, w.scales, x.dtype),
        copies,
        expected,
    )


class MarlinMxfp4Experts:
    """Sorting the rows and padding the tokens are not timed.

    The rows are gathered already, so every layer is padded as vLLM pads a down projection. That is
    no more than it pads gate and up.
    """

    def __init__(self, weights: Mxfp4) -> None:
        self._weights, self._kernel = weights, MarlinExperts()

    def grouped(self, x: Tensor, routing: Routing, expected: Tensor) -> Contender:
        layer, copies = self._weights.layer, self._rotation.copies(routing.share_read)
        experts = routing.ids.flatten().sort().values[:, None]
        problem = layer.problem(len(routing.ids), "mxfp4")
        launch = self._kernel.bind(problem, Tokens(x, topk_ids=experts))
        return Contender(launch, copies, expected, unpad=lambda y: y[:, : layer.n])

    @cached_property
    def _rotation(self) -> Rotation:
        _ops()
        codes, scales = self._weights.codes, self._weights.scales.view(torch.uint8)
        stored = Weight(codes[..., 0::2] | codes[..., 1::2] << 4, scales)
        data, scales, *_ = self._kernel.repack(self._weights.layer.problem(1, "mxfp4"), stored)
        return Rotation(
            Weight(data, scales),
            data.nbytes + scales.nbytes,
            lambda w: Weight(w.data.clone(), w.scales.clone()),
        )


def _ops() -> Any:
    """vLLM's logger keeps the stream that is stdout when it is imported, and stdout is ours."""
    with redirect_stdout(sys.stderr):
        return custom_ops()

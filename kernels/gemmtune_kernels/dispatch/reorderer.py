"""The launch that gathers tokens' values in the order of a weight's columns."""

import struct
from dataclasses import replace

from gemmtune_kernels.dispatch.quantiser import SCRATCH_ALIGNMENT_BYTES
from gemmtune_kernels.runtime.auxiliary import Prologue
from gemmtune_kernels.runtime.functions import BoundLaunch, Geometry
from gemmtune_kernels.values.arguments import MatrixParam
from gemmtune_kernels.values.layout import MatrixLayout
from gemmtune_kernels.values.plan import KernelSource
from gemmtune_kernels.values.rounding import ceil_div, round_up

_ARGUMENTS = struct.Struct("<QqQQQQ4i")
_RUN, _THREADS = 8, 128

REORDER = Prologue(KernelSource("ops/reorder.cu", "reorder"), f"{_ARGUMENTS.size}s")


def reordered(tokens: MatrixLayout) -> MatrixLayout:
    """A as the launch writes it: with its rows gathered already, and aligned."""
    return replace(tokens, ld=round_up(tokens.cols, _RUN), address=0, indices=0)


class Reorderer:
    """For tokens of one layout."""

    kernel = REORDER

    def __init__(self, tokens: MatrixLayout, ordinal: int) -> None:
        self._tokens, self._ordinal = tokens, ordinal
        blocks = tokens.rows * ceil_div(tokens.cols, _RUN * _THREADS)
        self._geometry = Geometry(blocks, _THREADS, 0)
        out_bytes = 2 * tokens.rows * reordered(tokens).stride
        self.scratch_bytes = round_up(out_bytes, SCRATCH_ALIGNMENT_BYTES)

    def bind(self, x: MatrixParam, out: int, order: int, stream: int, pdl: bool) -> BoundLaunch:
        """`out` and `order` are addresses."""
        tokens = self._tokens
        arguments = _ARGUMENTS.pack(
            *(x.address, tokens.stride, out, order, x.offsets, x.indices),
            *(tokens.rows, tokens.cols, tokens.num, x.rows),
        )
        return self.kernel.bind(self._ordinal, stream, self._geometry, arguments, pdl=pdl)

"""The arguments of one launch, and their bytes as `cuda/gemm_args.cuh` declares them."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from gemmtune_kernels.values.device import WARP_THREADS
from gemmtune_kernels.values.layout import MatrixLayout
from gemmtune_kernels.values.plan import LaunchPlan


class StridedPtr(NamedTuple):
    """One entry of a pointer table."""

    address: int
    stride: int

    def pack(self) -> bytes:
        return struct.pack("<Qi4x", *self)


class MatrixParam(NamedTuple):
    """A matrix as a kernel receives it. `resolve`, on the device, finds one group's part."""

    address: int = 0
    stride: int = 0
    """In elements. Zero makes `address` a table of `StridedPtr`, one for each group."""
    offsets: int = 0
    indices: int = 0
    rows: int = 0
    """Of gathered A, the rows that indices may name. Of stacked B, the rows from the start of one
    group to the next, where zero stands for n."""


class ScaleParam(NamedTuple):
    """FP8 scales in fp32. Strides count elements, and are zero where one scale serves all."""

    address: int = 0
    row_stride: int = 0
    """To the next token, output channel, or block of output channels."""
    k_stride: int = 0
    """To the next block along k."""
    group_stride: int = 0


class ChoicesParam(NamedTuple):
    """A router's choices, as `cuda/choices.cuh` declares them."""

    ids: int = 0
    expert_map: int = 0
    positions: int = 0
    """Where to write each choice's row. Zero if an earlier launch has sorted them."""
    id_words: int = 0
    experts: int = 0
    groups: int = 0
    top_k: int = 0
    total: int = 0

    @property
    def are_few(self) -> bool:
        """Whether a GEMM may sort them itself, with one to each lane of a warp."""
        return self.total <= WARP_THREADS


def to_param(layout: MatrixLayout) -> MatrixParam:
    return MatrixParam(layout.address, layout.stride, layout.offsets, layout.indices)


_NO_MATRIX = MatrixParam()
NO_SCALES = ScaleParam()
_NO_CHOICES = ChoicesParam()


@dataclass(slots=True, kw_only=True)
class Operands:
    """Where one call's data lies on the device.

    With groups, `a`, `c` and `d` carry the same `offsets`; stacked weights have none, since group
    g starts at row g·`rows`; and `bias` and `channel_scale` are [groups, n]. Packed weights have
    a stride of k. `bias` has D's type, and `channel_scale` is fp32.
    """

    m: int
    a: MatrixParam
    b: MatrixParam
    d: MatrixParam
    c: MatrixParam = _NO_MATRIX
    u: ScaleParam = NO_SCALES
    v: ScaleParam = NO_SCALES
    bias: int = 0
    channel_scale: int = 0
    alpha: float = 1.0
    beta: float = 0.0
    batch_strides: tuple[int, int, int, int] = (0, 0, 0, 0)
    """Elements from one matrix of a strided batch to the next, for A, B, C and D."""
    routing_is_settled: bool = False
    """Whether the routing that the kernel reads was written before the previous one began."""
    choices: ChoicesParam = _NO_CHOICES
    """For a kernel that `can_sort`, to be read in place of the offsets and the indices."""
    sets_up_early: bool = False
    """Without `pdl`, the kernel may still start beside the previous one, and read nothing yet."""


class Start(IntEnum):
    """As in `cuda/gemm_args.cuh`."""

    AFTER_PREVIOUS, EARLY, EARLY_WITH_ROUTING = range(3)


CHOICES_FORMAT = "QQQiiiii4x"
GEMM_ARGS = struct.Struct(f"<{'QiiQQ' * 4}{'Qiii4x' * 2}QQQff{'i' * 8}{CHOICES_FORMAT}")
_ROUND_ADDRESSES = struct.Struct("<Q88sQ24sQ56sQ88s")
"""`GEMM_ARGS` as the addresses of A, D, U and the workspace, and the bytes after each."""


def pack_gemm_args(
    plan: LaunchPlan, operands: Operands, workspace: int, pdl: bool = False
) -> bytes:
    o = operands
    matrices = (
        field
        for matrix in (o.a, o.b, o.c, o.d)
        for field in (matrix.address, matrix.stride, matrix.rows, matrix.offsets, matrix.indices)
    )
    epilogue = (o.bias, o.channel_scale, workspace, o.alpha, o.beta)
    sizes = (o.m, plan.n, plan.k, plan.grid.groups, plan.split_k, plan.swizzle, plan.stages)
    early = Start.EARLY_WITH_ROUTING if o.routing_is_settled else Start.EARLY
    start = early if pdl else Start.AFTER_PREVIOUS
    return GEMM_ARGS.pack(*matrices, *o.u, *o.v, *epilogue, *sizes, start, *o.choices)


def address_replacer(packed: bytes) -> Callable[[int, int, int, int], bytes]:
    """Gives those `GEMM_ARGS` with other addresses of A, U, D and the workspace."""
    after_a, after_d, after_u, rest = _ROUND_ADDRESSES.unpack(packed)[1::2]
    return lambda a, u, d, workspace: _ROUND_ADDRESSES.pack(
        a, after_a, d, after_d, u, after_u, workspace, rest
    )

"""Launches kernels on the machine. Every address is one in this process."""

import ctypes
import mmap
import re
import struct
import subprocess

import numpy as np

from gemmtune_kernels.values.arguments import pack_gemm_args
from gemmtune_kernels.values.plan import Axis
from gemmtune_kernels.values.rounding import round_up
from tests.emulator.build import build_kernel

MAX_SHARED_BYTES = 232_448
MAX_RANK = 5
TENSOR_MAP = struct.Struct("<Q5q5i5iii32x")
"""`Tiling` in machine/copies.cpp."""


class EmulationError(AssertionError):
    """The kernel would fault or hang on a GPU, or the driver would refuse its launch."""


def emulate(plan, operands, workspace=0, pdl=False):
    """Run one GEMM."""
    maps = [encode_tensor_map(tensor_map, operands, plan.n) for tensor_map in plan.tensor_maps]
    launch(
        plan.source,
        plan.grid.blocks(operands.m),
        plan.threads,
        *maps,
        pack_gemm_args(plan, operands, workspace, pdl),
        shared_bytes=plan.shared_bytes,
        cluster=plan.cluster,
    )


def launch(source, blocks, threads, *parameters, shared_bytes=0, cluster=1):
    """Run any kernel, given the bytes of each of its parameters."""
    require(1 <= threads <= 1024, f"a block cannot have {threads} threads")
    require(1 <= cluster <= 8, f"a cluster cannot have {cluster} blocks")
    require(blocks > 0 and blocks % cluster == 0, f"{blocks} blocks in clusters of {cluster}")
    require(shared_bytes <= MAX_SHARED_BYTES, f"no block gets {shared_bytes} shared bytes")

    library = build_kernel(source)
    run = ctypes.PyDLL(library).run_kernel  # PyDLL keeps the GIL, and there is one machine.
    run.restype = ctypes.c_char_p
    packed = b"".join(parameters)
    failure = run(blocks, threads, shared_bytes, cluster, packed, len(packed))
    require(not failure, failure and with_source_lines(failure.decode(), library))


def guarded(array):
    """A copy that ends within 16 bytes of an unreadable page, so that an overrun is reported."""
    usable_bytes = round_up(array.nbytes, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, usable_bytes + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(pages.ctypes.data + usable_bytes)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    copy = np.ndarray(array.shape, array.dtype, pages, usable_bytes - round_up(array.nbytes, 16))
    copy[...] = array
    return copy


def encode_tensor_map(tensor_map, operands, n=0):
    """Refuses what cuTensorMapEncodeTiled would. None stands for a map that is not used."""
    if tensor_map is None or operands.m < tensor_map.least_m:
        return bytes(TENSOR_MAP.size)
    matrix = getattr(operands, tensor_map.operand)
    element_bytes, swizzle_bytes = tensor_map.element_bytes, tensor_map.swizzle_bytes
    stride_bytes = matrix.stride * element_bytes
    axes = [*tensor_map.axes, *[Axis(1, 1)] * (MAX_RANK - 1 - len(tensor_map.axes))]
    box = (tensor_map.box_columns, *(axis.box_at(operands.m) for axis in axes))
    box_row_bytes = tensor_map.box_columns * element_bytes
    extents = (tensor_map.columns, *(axis.extent or operands.m for axis in axes))
    strides = [(axis.stride_rows or matrix.rows or n) * stride_bytes for axis in axes]

    require(len(box) == MAX_RANK, f"{tensor_map} has too many axes")
    require(matrix.address % 16 == stride_bytes % 16 == 0, f"{tensor_map} is misaligned: {matrix}")
    require(min(extents) > 0, f"{tensor_map} is empty")
    require(min(box) > 0 and max(box) <= 256 and box_row_bytes % 16 == 0, f"bad box: {tensor_map}")
    require(swizzle_bytes in (0, 32, 64, 128), f"bad swizzle: {tensor_map}")
    require(swizzle_bytes in (0, box_row_bytes), f"box and swizzle differ in width: {tensor_map}")
    rank = 1 + len(tensor_map.axes)
    return TENSOR_MAP.pack(
        matrix.address, element_bytes, *strides, *extents, *box, rank, swizzle_bytes
    )


def require(condition, message):
    if not condition:
        raise EmulationError(message)


def with_source_lines(failure, library):
    """The machine reports a call stack as code offsets between braces."""

    def lines(match):
        command = ["addr2line", "--inlines", "--basenames", "-e", library, *match[1].split()]
        found = subprocess.run(command, input="", capture_output=True, text=True).stdout
        return " from ".join(re.findall(r"\S+\.cuh?:\d+", found))

    return re.sub(r"\{(.*?)\}", lines, failure)


def bind_auxiliary(kernel, ordinal, stream, geometry, parameters, pdl):
    """In the place of `AuxiliaryKernel.bind`, for a kernel whose one parameter is a struct."""
    blocks, threads, shared_bytes, _ = geometry

    def launch_bound():
        if blocks:
            launch(kernel.source, blocks, threads, parameters, shared_bytes=shared_bytes)

    return launch_bound

"""From a launch spec to a kernel that is ready, and the launcher of every `LaunchPlan`."""

import ctypes
from functools import lru_cache

from gemmtune_kernels.arguments import GEMM_ARGS, Operands, pack_gemm_args
from gemmtune_kernels.context import Context
from gemmtune_kernels.families.cublaslt import FAMILY as CUBLASLT
from gemmtune_kernels.plan import LaunchPlan, TensorMap
from gemmtune_kernels.problem import Problem
from gemmtune_kernels.runtime import cublaslt, functions
from gemmtune_kernels.runtime.devices import gpu_info
from gemmtune_kernels.runtime.driver import bindings, call
from gemmtune_kernels.runtime.prepared import PreparedKernel
from gemmtune_kernels.spec import LaunchSpec

TENSOR_MAP_BYTES = 128
_REMEMBERED_MAPS = 1024
"""For one operand of one kernel: more than the layers of any model that share a shape."""


def prepare(spec: LaunchSpec, problem: Problem, ordinal: int = 0) -> PreparedKernel:
    """Check the spec, then compile and load its kernel if no earlier call has."""
    context = Context(gpu_info(ordinal).device_class, problem)
    spec = context.adopt(spec)
    if spec.family == CUBLASLT:
        return cublaslt.prepare(spec, problem, ordinal)
    return PlannedKernel(context.plan(spec), spec, ordinal)


def is_ready(spec: LaunchSpec, problem: Problem, ordinal: int = 0) -> bool:
    """Whether `prepare` would neither compile nor load."""
    if spec.family == CUBLASLT:
        return cublaslt.is_started(ordinal)
    context = Context(gpu_info(ordinal).device_class, problem)
    return functions.is_loaded(context.plan(context.adopt(spec)).source, ordinal)


class PlannedKernel(PreparedKernel):
    def __init__(self, plan: LaunchPlan, spec: LaunchSpec, ordinal: int = 0) -> None:
        super().__init__(spec, ordinal)
        self.plan = plan
        self._blocks = lru_cache(plan.grid.blocks)
        self._encoders = [(each.operand, _MapEncoder(each).encode) for each in plan.tensor_maps]
        self._frame = functions.CallFrame(
            functions.load(plan.source, ordinal),
            ordinal,
            [TENSOR_MAP_BYTES] * len(plan.tensor_maps) + [GEMM_ARGS.size],
            threads=plan.threads,
            shared_bytes=plan.shared_bytes,
            cluster=plan.cluster,
        )

    def _enqueue(self, operands: Operands, stream: int, workspace: int, pdl: bool) -> None:
        blocks = self._blocks(operands.m)
        if not blocks:
            return
        parameters = b""
        for operand, encode in self._encoders:
            matrix = getattr(operands, operand)
            parameters += encode(matrix.address, matrix.stride, operands.m)
        parameters += pack_gemm_args(self.plan, operands, workspace)
        self._frame.launch(parameters, blocks, stream, pdl)


class _MapEncoder:
    """Encodes one tensor map of a plan. A map holds no resource, so stale ones do no harm."""

    def __init__(self, tensor_map: TensorMap) -> None:
        driver = bindings()
        self._map = tensor_map
        self._u64 = driver.cuuint64_t
        self._data_type = getattr(
            driver.CUtensorMapDataType,
            f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * tensor_map.element_bytes}",
        )
        swizzle = f"{tensor_map.swizzle_bytes}B" if tensor_map.swizzle_bytes else "NONE"
        self._tiling = (
            [driver.cuuint32_t(tensor_map.box_columns), driver.cuuint32_t(tensor_map.box_rows)],
            [driver.cuuint32_t(1), driver.cuuint32_t(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        self.encode = lru_cache(_REMEMBERED_MAPS)(self._encode)

    def _encode(self, address: int, stride: int, m: int) -> bytes:
        rows = m if self._map.rows is None else self._map.rows
        extents = [self._u64(self._map.columns), self._u64(rows)]
        strides = [self._u64(stride * self._map.element_bytes)]
        encoded = call(
            "cuTensorMapEncodeTiled", self._data_type, 2, address, extents, strides, *self._tiling
        )
        return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)

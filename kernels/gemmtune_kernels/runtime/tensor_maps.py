"""TMA tensor maps."""

import ctypes
from collections.abc import Callable
from functools import lru_cache

from gemmtune_kernels.runtime.driver import bindings, failure
from gemmtune_kernels.values.plan import TensorMap

TENSOR_MAP_BYTES = 128
_REMEMBERED_LAYOUTS = 1024

Encoder = Callable[[int], bytes]
"""From an operand's address to the map's bytes. It needs a current context."""


@lru_cache(_REMEMBERED_LAYOUTS)
def encoder(form: TensorMap, m: int, stride: int, group_rows: int) -> Encoder:
    """For an operand whose rows are `stride` elements apart, and its groups `group_rows` rows."""
    driver = bindings()
    row_bytes = stride * form.element_bytes
    extents = [form.columns, *(axis.extent or m for axis in form.axes)]
    strides = [(axis.stride_rows or group_rows) * row_bytes for axis in form.axes]
    box = [form.box_columns, *(axis.box_at(m) for axis in form.axes)]
    swizzle = f"{form.swizzle_bytes}B" if form.swizzle_bytes else "NONE"
    bits = 8 * form.element_bytes
    data_type = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{bits}")
    tiling = (
        list(map(driver.cuuint64_t, extents)),
        list(map(driver.cuuint64_t, strides)),
        list(map(driver.cuuint32_t, box)),
        [driver.cuuint32_t(1)] * len(box),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    encode_tiled, rank = driver.cuTensorMapEncodeTiled, len(box)

    def encode(address: int) -> bytes:
        status, encoded = encode_tiled(data_type, rank, address, *tiling)
        if status:
            raise failure("cuTensorMapEncodeTiled", status)
        return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)

    return encode

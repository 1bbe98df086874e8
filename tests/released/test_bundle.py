"""The released bundle, under today's C++ header."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from gemmtune import QuantisedWeight
from gemmtune_kernels.runtime.tensor_maps import TENSOR_MAP_BYTES
from gemmtune_kernels.values.arguments import ScaleParam
from tests.kernels.bundle.buffers import BF16, Buffers, assert_close

pytest.importorskip("cuda.bindings", reason="needs a CUDA extra")

from benchmarks.native import NativeBundle, build, build_shim
from tests.kernels.runtime.fake_driver import driver_folder, run_program

PROGRAM = Path(__file__).with_name("launch.cpp")
PROMOTION_OFFSET, L2_128B, L2_256B = 112, 2, 3
"""In the fake driver's tensor maps."""
ARGUMENT_BYTES = 240


def with_todays_l2_promotion(maps_hex):
    """It was 256 bytes and is 128. That is a hint to the cache, and changes no output."""
    maps = bytearray.fromhex(maps_hex)
    for place in range(PROMOTION_OFFSET, len(maps), TENSOR_MAP_BYTES):
        if maps[place] == L2_256B:
            maps[place] = L2_128B
    return maps.hex()


def launches_of(program, bundle):
    """The fake driver reports as many bytes of arguments as today's kernels take."""
    workspace_bytes, *calls = run_program([program, bundle])
    for call in calls:
        if "args" in call:
            call["args"] = call["args"][: 2 * ARGUMENT_BYTES]
    return [workspace_bytes, *calls]


def test_todays_header_launches_what_the_bundles_own_does(released):
    bundle, linking = released / "bundle", ("-L", driver_folder(), "-l:libcuda.so.1")
    then = build(PROGRAM, released / "then", *linking, include=bundle / "include")
    today = build(PROGRAM, released / "today", *linking)
    workspace_bytes, *launches = launches_of(then, bundle)
    assert len(launches) == 8
    launches = [each | {"maps": with_todays_l2_promotion(each["maps"])} for each in launches]

    # These kernels count on zeroed counters, which the first two problems' splits use.
    clear = {"clear": 0xA000, "value": 0, "bytes": 1 << 16, "stream": 0x57}
    expected = [workspace_bytes]
    for split, other_split, *rest in (launches[:4], launches[4:]):
        expected += [clear, split, clear, other_split, *rest]
    assert launches_of(today, bundle) == expected


def dense(buffers, m, n, bias):
    x, w, b = buffers.integers(m, 4096), buffers.integers(n, 4096), 50 * buffers.integers(n) * bias
    operands = buffers.operands(x.astype(BF16), w.astype(BF16), (m, n))
    operands.bias = buffers.upload(b.astype(BF16)) if bias else 0
    return f"n={n} k=4096 dtype=bf16" + " bias=1" * bias, operands, x @ w.T + b


def gathered(buffers, w):
    x = buffers.integers(4, 256)
    operands = buffers.operands(x.astype(BF16), w.data, (5, 144))
    buffers.gather(operands, [0, 2, 5], [3, 0, 1, 1, 2])
    first, second = w.dequantise()
    right = np.concatenate([x[[3, 0]] @ first.T, x[[1, 1, 2]] @ second.T])
    return "n=144 k=256 dtype=w4a16 groups=2 a_striding=indexed", operands, right


def scaled(buffers, w):
    x = buffers.integers(12, 256)
    operands = buffers.operands(x.astype(ml_dtypes.float8_e4m3fn), w.data, (12, 144))
    operands.u = ScaleParam(buffers.upload(np.full((2, 12), 0.5, np.float32)), 1, 12)
    operands.v = ScaleParam(buffers.upload(w.scales), 2, 1)
    return "n=144 k=256 dtype=fp8", operands, 0.5 * x @ w.dequantise().T


@pytest.mark.gpu
@pytest.mark.hopper
def test_its_kernels_run_in_a_workspace_that_holds_anything_or_without_one(released):
    import cupy

    if cupy.cuda.Device(0).attributes["MultiProcessorCount"] != 132:
        pytest.skip("needs a GPU with 132 SMs")
    buffers = Buffers()
    experts, fp8 = (
        QuantisedWeight.load(released / f"weights/{name}.npz", like=np.empty(0))
        for name in ("w4a16-128-experts", "fp8-block-plain")
    )
    cases = [dense(buffers, 13, 256, False), dense(buffers, 200, 1024, True)]
    cases += [gathered(buffers, experts), scaled(buffers, fp8)]
    bundle = NativeBundle(build_shim(released), released / "bundle")
    dirty = cupy.empty(bundle.workspace_bytes, cupy.uint8)

    for key, operands, right in cases:
        for bundle.workspace, pdl in ((dirty.data.ptr, False), (dirty.data.ptr, True), (0, False)):
            dirty.fill(0x5A)
            bundle.launch(key, operands, 0, pdl)
            assert_close(buffers.take_output(operands), right)

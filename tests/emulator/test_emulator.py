"""The emulator runs a correct kernel correctly, and exposes each mistake that it claims to."""

import ctypes
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from gemmtune_kernels.values.arguments import MatrixParam
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.plan import Axis, KernelSource, TensorMap
from tests.emulator import EmulationError, guarded, launch
from tests.emulator.build import build_machine
from tests.emulator.launcher import encode_tensor_map

SOURCE = KernelSource(str(Path(__file__).with_name("flawed_gemm.cu")), "flawed_gemm")
SHARED_BYTES = 64 * 128 + 16 * 128 + 16 * 4 + 16
FLAWS = {
    "none": None,
    "no cluster sync": "not initialised",
    "no wait for loads": "has exited",
    "too many bytes": r"deadlock\s+threads 0-127 of block 0: .*16 bytes\) .*flawed_gemm.cu:\d+",
    "too few bytes": r"exited|deadlock",
    "no wait for copies": None,
    "no wait for wgmma": None,
    "past shared memory": r"outside the block's 10320\s+thread \d+ of block \d .*flawed_gemm.cu",
    "early exit": "has exited",
    "misaligned store": "misaligned access",
    "past output": r"Segmentation fault.*\s+thread 127 of block 1 flawed_gemm.cu",
}


def errors_with(flaw):
    """Ragged in m and k, so that the boxes are partly filled with zeros."""
    random = np.random.default_rng(0)
    a, b = (guarded(random.integers(-4, 5, (rows, 56)).astype(bfloat16)) for rows in (100, 16))
    bias = np.arange(16, dtype=np.float32)
    d = guarded(np.zeros((128, 16), np.float32))
    operands = SimpleNamespace(
        m=100, a=MatrixParam(a.ctypes.data, 56), b=MatrixParam(b.ctypes.data, 56)
    )
    axes = {"a": Axis(100, 64), "b": Axis(16, 8)}
    maps = [TensorMap(operand, 2, 56, 64, (axis,), 128) for operand, axis in axes.items()]
    parameters = [encode_tensor_map(tensor_map, operands) for tensor_map in maps]
    parameters.append(struct.pack("<QQi4x", bias.ctypes.data, d.ctypes.data, [*FLAWS].index(flaw)))
    launch(SOURCE, 2, 128, *parameters, shared_bytes=SHARED_BYTES, cluster=2)
    return d - bias - np.pad(a.astype(float) @ b.astype(float).T, ((0, 28), (0, 0)))


def test_a_correct_kernel_is_exact():
    assert not errors_with("none").any()


@pytest.mark.parametrize("flaw", [flaw for flaw, report in FLAWS.items() if report])
def test_a_fault_is_reported(flaw):
    with pytest.raises(EmulationError, match=FLAWS[flaw]):
        errors_with(flaw)


@pytest.mark.parametrize("flaw", ["no wait for copies", "no wait for wgmma"])
def test_a_missing_wait_spoils_the_output(flaw):
    assert errors_with(flaw).any()


@pytest.mark.parametrize(
    ("element", "dtype"),
    [(Element.BF16, bfloat16), (Element.FP16, np.float16), (Element.E4M3, float8_e4m3fn)],
)
def test_narrow_floats_round_as_numpy_does(element, dtype):
    machine = ctypes.CDLL(build_machine())
    machine.round_trip.restype = ctypes.c_float
    random = np.random.default_rng(0)
    values = np.ldexp(random.integers(-7000, 7000, 3000), random.integers(-40, -3, 3000))
    rounded = [machine.round_trip([*Element].index(element), ctypes.c_double(x)) for x in values]
    np.testing.assert_array_equal(rounded, values.astype(dtype).astype(np.float32))

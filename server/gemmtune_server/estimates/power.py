"""The least time that a card's power cap allows, once a step has run for longer than a burst."""

from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.roofline import arithmetic_us, dram_us
from gemmtune_kernels.values.device import DeviceClass

# The power that each draws at its nominal rate, over the cap. Least squares on the relative error,
# over sustained steps of Llama's layers on an H200: three formats, at m from 256 to 2048.
_MEMORY_DRAW = 0.51
_ARITHMETIC_DRAW, _BYTE_ARITHMETIC_DRAW = 1.39, 1.72


def power_floor_us(problem: Problem, device: DeviceClass) -> float:
    """Memory and arithmetic may overlap in time, but their energies add up."""
    draw = _BYTE_ARITHMETIC_DRAW if problem.a_dtype.bits == 8 else _ARITHMETIC_DRAW
    return draw * arithmetic_us(problem, device) + _MEMORY_DRAW * dram_us(problem, device)

"""The least time that a card's power cap allows, once a step has run for longer than a burst."""

from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.roofline import arithmetic_us, groups_in_use, moved_bytes
from gemmtune_kernels.values.device import DeviceClass

# Least squares on the relative error, over sustained steps of Llama's layers on an H200: three
# formats, at m from 256 to 2048.
_ARITHMETIC_DRAW, _BYTE_ARITHMETIC_DRAW = 1.39, 1.72
"""The power that tensor cores would draw at their nominal rate, over the cap."""
_BYTES_PER_US_AT_CAP = 9.4e6
"""The traffic that would alone draw all the power. A byte costs no more in slower memory."""


def power_floor_us(problem: Problem, device: DeviceClass) -> float:
    """Memory and arithmetic may overlap in time, but their energies add up."""
    draw = _BYTE_ARITHMETIC_DRAW if problem.a_dtype.bits == 8 else _ARITHMETIC_DRAW
    memory_us = moved_bytes(problem, groups_in_use(problem)) / _BYTES_PER_US_AT_CAP
    return draw * arithmetic_us(problem, device) + memory_us

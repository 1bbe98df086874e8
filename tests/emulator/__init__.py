"""Runs the real CUDA kernels on the CPU, so that broken indexing and missing waits show in CI.

g++ compiles a kernel with `device/ptx` in place of `cuda/ptx`. Those models call the machine in
`machine/`, where each thread is a fiber and one cluster runs at a time. The machine is as awkward
as the hardware is allowed to be: a warp runs as far ahead as it can, an asynchronous copy poisons
its target at once and lands as late as possible, and shared memory starts full of NaNs.

It knows nothing of time, caches, memory fences or the rounding inside tensor cores.
"""

from tests.emulator.launcher import EmulationError, bind_auxiliary, emulate, guarded, launch

__all__ = ["EmulationError", "bind_auxiliary", "emulate", "guarded", "launch"]

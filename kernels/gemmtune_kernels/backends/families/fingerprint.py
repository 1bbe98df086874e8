"""What the timings of one of our families depend on: its machine code and its launch plans.

Compiling every variant for every form of problem would take a worker many minutes. NVRTC is
deterministic, so the machine code is pinned by what goes in instead: the compiler's build and
options, the tokens of the sources, and each plan's macros.
"""

from collections.abc import Iterator
from functools import cache

from gemmtune_kernels.backends.families.kernel import Kernel
from gemmtune_kernels.backends.families.probes import probes
from gemmtune_kernels.runtime import compiler, nvrtc
from gemmtune_kernels.runtime.sources import digest, read_with_headers
from gemmtune_kernels.runtime.tokens import token_text
from gemmtune_kernels.values.device import DeviceClass

_ROUND, _RAGGED = "n=4096 k=4096", "n=1104 k=448"
_SHAPES = {
    DeviceClass(80, 108, 40, 2040): _RAGGED,
    DeviceClass(90, 132, 50, 3350): _ROUND,
    DeviceClass(90, 114, 50, 2040): _RAGGED,
    DeviceClass(120, 170, 96, 1790): _ROUND,
}
"""Not taken from the catalogue, so that a new card makes nothing stale."""
_SWIZZLE = 3
_ROWS = 1000


def fingerprint(family: type[Kernel]) -> str:
    options = [compiler.options(device.arch) for device in _SHAPES]
    code = {name: token_text(text) for name, text in read_with_headers(family.file)}
    return digest(family.version, nvrtc.version(), options, code, _plans_digest(family))[:16]


@cache
def _plans_digest(family: type[Kernel]) -> str:
    return digest(sorted(digest(kernel.params, *_launches(kernel)) for kernel in family.variants()))


def _launches(kernel: Kernel) -> Iterator[object]:
    for device, shape in _SHAPES.items():
        for problem in probes(kernel, device, shape).values():
            for setting in kernel.settings(problem, device):
                workspace_bytes = kernel.workspace_bytes(setting, problem, device)
                plan = kernel.plan(kernel.spec(setting, workspace_bytes, _SWIZZLE), problem, device)
                yield plan, plan.grid.blocks(_ROWS), workspace_bytes

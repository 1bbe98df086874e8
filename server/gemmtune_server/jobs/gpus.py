"""The GPUs that workers run on. Naming one opens no CUDA context: only its child process does."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gemmtune_kernels.measure.replay import ReplayGpu

from gemmtune_kernels.device import OLDEST_ARCH
from gemmtune_kernels.errors import NoGpu
from gemmtune_kernels.measure.gpu import Gpu


@dataclass(frozen=True, slots=True)
class GpuSlot:
    name: str
    """A card's UUID, or the name of a stand-in."""
    open: Callable[[], Gpu]
    """Pickled, and called in the child."""
    physical: bool = True
    """A card takes one worker. A stand-in, such as a recording, takes any number."""


def replay_gpu(recording: str) -> GpuSlot:
    device = ReplayGpu(recording).device_class  # An unknown recording is refused here.
    return GpuSlot(device.name, partial(ReplayGpu, recording), physical=False)


def local_gpus() -> list[GpuSlot]:
    """Each supported GPU that `CUDA_VISIBLE_DEVICES` leaves visible."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise NoGpu("tuning needs CUDA: install gemmtune[cuda12] or gemmtune[cuda13]") from None

    def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        try:
            status, *values = function(*arguments)
        except (RuntimeError, OSError):
            raise NoGpu("no NVIDIA driver was found") from None
        if status != driver.CUresult.CUDA_SUCCESS:
            raise NoGpu(f"no GPU is usable: the driver says {status.name}")
        return values[0] if values else None

    call(driver.cuInit, 0)
    major = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    slots = []
    for ordinal in range(call(driver.cuDeviceGetCount)):
        device = call(driver.cuDeviceGet, ordinal)
        if 10 * call(driver.cuDeviceGetAttribute, major, device) >= OLDEST_ARCH:
            identity = uuid.UUID(bytes=call(driver.cuDeviceGetUuid, device).bytes)
            slots.append(GpuSlot(f"GPU-{identity}", partial(_open_cuda, ordinal)))
    if not slots:
        raise NoGpu(f"no visible GPU is sm_{OLDEST_ARCH} or later")
    return slots


def _open_cuda(ordinal: int) -> Gpu:
    from gemmtune_kernels.measure.cuda_gpu import CudaGpu

    return CudaGpu(ordinal)

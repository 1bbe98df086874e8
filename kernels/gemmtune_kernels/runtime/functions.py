"""Kernels loaded on a GPU, and the one driver call that launches any of them."""

import ctypes
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from gemmtune_kernels.device import HOPPER_ARCH
from gemmtune_kernels.plan import KernelSource
from gemmtune_kernels.runtime.compiler import compile_kernel
from gemmtune_kernels.runtime.devices import attribute, gpu_info
from gemmtune_kernels.runtime.driver import bindings, call, failure, primary_context

_functions: dict[tuple[KernelSource, int], Any] = {}


def is_loaded(source: KernelSource, ordinal: int) -> bool:
    return (source, ordinal) in _functions


def load(source: KernelSource, ordinal: int) -> Any:
    """The kernel's `CUfunction`. Its module is never unloaded, since a graph may hold it."""
    if function := _functions.get((source, ordinal)):
        return function
    cubin = compile_kernel(source, gpu_info(ordinal).device_class.arch)
    names = bindings().CUfunction_attribute
    with primary_context(ordinal).entered():
        module = call("cuModuleLoadData", cubin.image)
        function = call("cuModuleGetFunction", module, source.symbol.encode())
        static_bytes = call(
            "cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
        )
        call(
            "cuFuncSetAttribute",
            function,
            names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static_bytes,
        )
    return _functions.setdefault((source, ordinal), function)


class CallFrame(threading.local):
    """A kernel's parameters and launch configuration, of which each thread has its own.

    The driver copies both during a launch, so they are made once and then overwritten.
    """

    def __init__(
        self,
        function: Any,
        ordinal: int,
        parameter_sizes: Sequence[int],
        *,
        threads: int,
        shared_bytes: int,
        cluster: int = 1,
    ) -> None:
        *offsets, total_bytes = accumulate(parameter_sizes, initial=0)
        self._parameters = ctypes.create_string_buffer(total_bytes)
        start = ctypes.addressof(self._parameters)
        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self._pointers_address = ctypes.addressof(self._pointers)
        self._function = function
        self._launch = bindings().cuLaunchKernelEx
        has_pdl = gpu_info(ordinal).device_class.arch >= HOPPER_ARCH
        self._configs = [_config(threads, shared_bytes, cluster, pdl) for pdl in (False, has_pdl)]
        """Without and with programmatic dependent launch."""

    def launch(self, parameters: bytes, blocks: int, stream: int, pdl: bool) -> None:
        """`parameters` lie end to end. The GPU's context must be current."""
        self._parameters.raw = parameters
        config = self._configs[pdl]
        config.gridDimX = blocks
        config.hStream = stream
        (status,) = self._launch(config, self._function, self._pointers_address, 0)
        if status:
            raise failure("cuLaunchKernelEx", status)


def _config(threads: int, shared_bytes: int, cluster: int, pdl: bool) -> Any:
    driver = bindings()
    names = driver.CUlaunchAttributeID
    attributes = []
    if cluster > 1:
        clustered = driver.CUlaunchAttribute()
        clustered.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = clustered.value.clusterDim
        shape.x, shape.y, shape.z = cluster, 1, 1
        attributes.append(clustered)
    if pdl:
        dependent = driver.CUlaunchAttribute()
        dependent.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
        attributes.append(dependent)

    config = driver.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX = threads
    config.sharedMemBytes = shared_bytes
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config

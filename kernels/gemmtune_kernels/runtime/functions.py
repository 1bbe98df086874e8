"""Kernels loaded on a GPU, and the one driver call that launches any of them."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from gemmtune_kernels.runtime.compiler import compile_kernel
from gemmtune_kernels.runtime.devices import attribute, gpu_info
from gemmtune_kernels.runtime.driver import bindings, call, primary_context
from gemmtune_kernels.values.plan import KernelSource

BoundLaunch = Callable[[], None]
"""A launch with everything worked out, its stream included. Each call queues it again."""

_REMEMBERED_CONFIGS = 4096


def launch_nothing() -> None:
    """The bound launch of an empty grid, which the driver would refuse."""


class Geometry(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int = 1


class Function:
    def __init__(self, handle: Any, ordinal: int) -> None:
        self.handle = handle
        """The `CUfunction`."""
        self._context = primary_context(ordinal)
        self._launch_kernel = bindings().cuLaunchKernelEx
        self._has_pdl = gpu_info(ordinal).device_class.has_pdl

    def prefer_shared_memory(self) -> None:
        """Have the SMs that run it give all that they can to shared memory, rather than to L1."""
        names = bindings().CUfunction_attribute
        carveout = names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        with self._context.entered():
            call("cuFuncSetAttribute", self.handle, carveout, 100)

    def bind(
        self, parameters: Sequence[bytes], geometry: Geometry, stream: int, pdl: bool
    ) -> BoundLaunch:
        if not geometry.blocks:
            return launch_nothing
        pointers = _pointer_array(len(parameters))(*parameters)  # It keeps them alive.
        config = _config(geometry, stream, pdl and self._has_pdl)
        launch_kernel, handle, at = self._launch_kernel, self.handle, ctypes.addressof(pointers)

        def launch() -> None:
            # The driver refuses it if another context is current, which is quicker than asking.
            if launch_kernel(config, handle, at, 0)[0]:
                self._launch_in_context(config, pointers)

        return launch

    def _launch_in_context(self, config: Any, pointers: "ctypes.Array[ctypes.c_char_p]") -> None:
        with self._context.entered():
            call("cuLaunchKernelEx", config, self.handle, ctypes.addressof(pointers), 0)


@cache
def _pointer_array(count: int) -> Any:
    return ctypes.c_char_p * count


_functions: dict[tuple[KernelSource, int], Function] = {}


def is_loaded(source: KernelSource, ordinal: int) -> bool:
    return (source, ordinal) in _functions


def load(source: KernelSource, ordinal: int) -> Function:
    """The module is never unloaded, since a graph may hold it."""
    if function := _functions.get((source, ordinal)):
        return function
    cubin = compile_kernel(source, gpu_info(ordinal).device_class.arch)
    names = bindings().CUfunction_attribute
    with primary_context(ordinal).entered():
        module = call("cuModuleLoadData", cubin.image)
        handle = call("cuModuleGetFunction", module, source.symbol.encode())
        static_bytes = call("cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
        call(
            "cuFuncSetAttribute",
            handle,
            names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static_bytes,
        )
    return _functions.setdefault((source, ordinal), Function(handle, ordinal))


@lru_cache(_REMEMBERED_CONFIGS)
def _config(geometry: Geometry, stream: int, pdl: bool) -> Any:
    """Never changed afterwards, so launches and threads share it."""
    driver = bindings()
    names = driver.CUlaunchAttributeID
    attributes = []
    if geometry.cluster > 1:
        clustered = driver.CUlaunchAttribute()
        clustered.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = clustered.value.clusterDim
        shape.x, shape.y, shape.z = geometry.cluster, 1, 1
        attributes.append(clustered)
    if pdl:
        dependent = driver.CUlaunchAttribute()
        dependent.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
        attributes.append(dependent)

    config = driver.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.gridDimX = geometry.blocks
    config.blockDimX = geometry.threads
    config.sharedMemBytes = geometry.shared_bytes
    config.hStream = stream
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config

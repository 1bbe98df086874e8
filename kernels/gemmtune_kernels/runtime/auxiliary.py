"""Plain kernels that serve the GEMMs: quantisers, routing, references."""

import re
import struct
from functools import cache

from gemmtune_kernels.runtime import functions
from gemmtune_kernels.runtime.functions import BoundLaunch, Function, Geometry
from gemmtune_kernels.values.plan import KernelSource


class AuxiliaryKernel:
    """`signature` has one `struct` code for each parameter, and `P` for a pointer."""

    def __init__(self, source: KernelSource, signature: str) -> None:
        self.source = source
        codes = re.findall(r"\d*\D", signature.replace("P", "Q"))
        self._layouts = [struct.Struct(f"<{code}") for code in codes]
        self._function = cache(self._loaded)  # A source is slow to hash.

    def is_loaded(self, ordinal: int) -> bool:
        return functions.is_loaded(self.source, ordinal)

    def load(self, ordinal: int) -> None:
        """Compile and load now, rather than in the first launch."""
        self._function(ordinal)

    def launch(
        self,
        ordinal: int,
        stream: int,
        blocks: int,
        threads: int,
        *arguments: float | bytes,
        shared_bytes: int = 0,
        pdl: bool = False,
    ) -> None:
        self.bind(ordinal, stream, Geometry(blocks, threads, shared_bytes), *arguments, pdl=pdl)()

    def bind(
        self, ordinal: int, stream: int, geometry: Geometry, *arguments: float | bytes, pdl: bool
    ) -> BoundLaunch:
        """For a hot path, which makes one launch again and again."""
        parameters = [
            each.pack(value) for each, value in zip(self._layouts, arguments, strict=True)
        ]
        return self._function(ordinal).bind(parameters, geometry, stream, pdl)

    def _loaded(self, ordinal: int) -> Function:
        return functions.load(self.source, ordinal)


class Prologue(AuxiliaryKernel):
    """A kernel beside which a GEMM starts.

    An SM must drain before it can divide its memory anew, so this one divides it as a GEMM does.
    """

    def _loaded(self, ordinal: int) -> Function:
        function = super()._loaded(ordinal)
        function.prefer_shared_memory()
        return function

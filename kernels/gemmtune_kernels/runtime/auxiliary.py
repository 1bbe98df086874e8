"""Plain kernels that serve the GEMMs: quantisers, routing, references."""

import re
import struct

from gemmtune_kernels.plan import KernelSource
from gemmtune_kernels.runtime import functions
from gemmtune_kernels.runtime.driver import primary_context

Extent = int | tuple[int, ...]


class AuxiliaryKernel:
    """`signature` has one `struct` code for each parameter, and `P` for a pointer."""

    def __init__(self, source: KernelSource, signature: str) -> None:
        self.source = source
        codes = re.findall(r"\d*\D", signature.replace("P", "Q"))
        self._sizes = [struct.calcsize(f"<{code}") for code in codes]
        self._layout = struct.Struct("<" + "".join(codes))
        self._frames: dict[int, functions.CallFrame] = {}

    def is_loaded(self, ordinal: int) -> bool:
        return functions.is_loaded(self.source, ordinal)

    def load(self, ordinal: int) -> None:
        """Compile and load now, rather than in the first launch."""
        if ordinal not in self._frames:
            function = functions.load(self.source, ordinal)
            self._frames[ordinal] = functions.CallFrame(function, ordinal, self._sizes)

    def launch(
        self,
        ordinal: int,
        stream: int,
        blocks: Extent,
        threads: Extent,
        *arguments: float | bytes,
        shared_bytes: int = 0,
        pdl: bool = False,
    ) -> None:
        grid = _in_three_dimensions(blocks)
        if 0 in grid:
            return
        self.load(ordinal)
        frame = self._frames[ordinal]
        config = frame.configs[pdl]
        blocks_x, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = _in_three_dimensions(threads)
        config.sharedMemBytes = shared_bytes
        parameters = self._layout.pack(*arguments)

        context = primary_context(ordinal)
        if context.is_current():
            frame.launch(parameters, blocks_x, stream, pdl)
        else:
            with context.entered():
                frame.launch(parameters, blocks_x, stream, pdl)


def _in_three_dimensions(extent: Extent) -> tuple[int, ...]:
    return (*extent, 1, 1)[:3] if isinstance(extent, tuple) else (extent, 1, 1)

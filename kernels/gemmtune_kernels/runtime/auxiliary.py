"""Plain kernels that serve the GEMMs: quantisers, routing, references."""

import re
import struct

from gemmtune_kernels.plan import KernelSource
from gemmtune_kernels.runtime import functions
from gemmtune_kernels.runtime.driver import primary_context


class AuxiliaryKernel:
    """`signature` has one `struct` code for each parameter, and `P` for a pointer."""

    def __init__(self, source: KernelSource, signature: str) -> None:
        self.source = source
        codes = re.findall(r"\d*\D", signature.replace("P", "Q"))
        self._sizes = [struct.calcsize(f"<{code}") for code in codes]
        self._layout = struct.Struct("<" + "".join(codes))
        self._frames: dict[tuple[int, int, int], functions.CallFrame] = {}

    def is_loaded(self, ordinal: int) -> bool:
        return functions.is_loaded(self.source, ordinal)

    def load(self, ordinal: int) -> None:
        """Compile and load now, rather than in the first launch."""
        functions.load(self.source, ordinal)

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
        if not blocks:
            return
        shape = (ordinal, threads, shared_bytes)
        frame = self._frames.get(shape) or self._frames.setdefault(shape, self._frame(*shape))
        parameters = self._layout.pack(*arguments)
        context = primary_context(ordinal)
        if context.is_current():
            frame.launch(parameters, blocks, stream, pdl)
        else:
            with context.entered():
                frame.launch(parameters, blocks, stream, pdl)

    def _frame(self, ordinal: int, threads: int, shared_bytes: int) -> functions.CallFrame:
        function = functions.load(self.source, ordinal)
        return functions.CallFrame(
            function, ordinal, self._sizes, threads=threads, shared_bytes=shared_bytes
        )

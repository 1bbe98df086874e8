"""Plain kernels that serve the GEMMs: quantisers, routing, references."""

import re
import struct
from collections.abc import Callable

from gemmtune_kernels.plan import KernelSource
from gemmtune_kernels.runtime import functions
from gemmtune_kernels.runtime.driver import primary_context

BoundLaunch = Callable[[bytes, int, bool], None]
"""Takes the packed parameters, the stream and pdl."""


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
        launch = self.bind(ordinal, blocks, threads, shared_bytes)
        launch(self._layout.pack(*arguments), stream, pdl)

    def bind(self, ordinal: int, blocks: int, threads: int, shared_bytes: int) -> BoundLaunch:
        """For a hot path, which launches one shape again and again."""
        if not blocks:
            return lambda parameters, stream, pdl: None
        shape = (ordinal, threads, shared_bytes)
        frame = self._frames.get(shape) or self._frames.setdefault(shape, self._frame(*shape))
        context = primary_context(ordinal)

        def launch(parameters: bytes, stream: int, pdl: bool) -> None:
            if context.is_current():
                frame.launch(parameters, blocks, stream, pdl)
            else:
                with context.entered():
                    frame.launch(parameters, blocks, stream, pdl)

        return launch

    def _frame(self, ordinal: int, threads: int, shared_bytes: int) -> functions.CallFrame:
        function = functions.load(self.source, ordinal)
        return functions.CallFrame(
            function, ordinal, self._sizes, threads=threads, shared_bytes=shared_bytes
        )

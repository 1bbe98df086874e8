"""A kernel that is ready to launch, whichever backend it is from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from gemmtune_kernels.runtime.driver import primary_context
from gemmtune_kernels.runtime.functions import BoundLaunch, launch_nothing
from gemmtune_kernels.values.arguments import Operands
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.spec import LaunchSpec

Mover = Callable[[int, int, int, int, int], BoundLaunch]
"""Gives a launch for the addresses of A, its scales U, D and the workspace, and a stream."""

_REMEMBERED_PLACES = 16


class PreparedKernel(ABC):
    """Any thread may launch it, on any stream of its GPU, also while that is being captured.

    It owns no device memory, and keeps nothing from one launch for the next.
    """

    can_sort = False
    """Whether it takes `Operands.choices`, if they are few."""
    gains_from_overlap = True
    """If not, a layer lets it start early only behind the call's own small launches."""

    def __init__(self, spec: LaunchSpec, ordinal: int) -> None:
        self.spec = spec
        self.ordinal = ordinal
        self.workspace_bytes = spec.workspace_bytes
        """What a launch needs, which may differ from what its spec allows."""
        self._context = primary_context(ordinal)

    def launch(
        self, operands: Operands, stream: int, workspace: int = 0, pdl: bool = False
    ) -> None:
        """Queue the GEMM. Its m may not exceed the one that was prepared.

        Args:
            workspace: The address of `workspace_bytes`, aligned to 256. They may hold anything,
                and nothing else may use them until the launch has ended.
            pdl: Let the kernel start, and read its weights, before the previous one ends.
        """
        self.bind(operands, stream, workspace, pdl)()

    def bind(
        self, operands: Operands, stream: int, workspace: int = 0, pdl: bool = False
    ) -> BoundLaunch:
        """Work out a `launch` that will recur. The operands must not be changed afterwards."""
        if not operands.m:
            return launch_nothing
        if self.workspace_bytes and not workspace:
            raise InvalidProblem(f"{self.spec} needs a workspace of {self.workspace_bytes} bytes")
        return self._context.run(self._bind, operands, stream, workspace, pdl)

    def mover(self, operands: Operands, pdl: bool = False) -> Mover:
        """A quicker `bind` for a layer, whose tokens and output lie elsewhere from call to call.

        They must stay aligned as they are in `operands`.
        """

        @lru_cache(_REMEMBERED_PLACES)
        def bound(a: int, u: int, d: int, workspace: int, stream: int) -> BoundLaunch:
            moved = replace(
                operands,
                a=operands.a._replace(address=a),
                u=operands.u._replace(address=u),
                d=operands.d._replace(address=d),
            )
            return self.bind(moved, stream, workspace, pdl)

        return bound

    @abstractmethod
    def _bind(self, operands: Operands, stream: int, workspace: int, pdl: bool) -> BoundLaunch:
        """There is at least one row. The GPU's context is current now, but may not be later."""

"""The plans and launches that layers have worked out. Neither holds an array."""

from collections.abc import Hashable
from dataclasses import dataclass

from gemmtune_kernels.dispatch.call_plan import CallMover, CallPlan
from gemmtune_kernels.dispatch.traits import Traits
from gemmtune_kernels.runtime.functions import BoundLaunch, launch_nothing

_MAX_CALLS = 1 << 14
"""A 70B model has 560 layers, and each has one for every m."""


@dataclass(slots=True, eq=False)
class Call:
    """One layer, called with arrays of certain traits. Threads replace its pairs whole."""

    plan: CallPlan
    last_mover: tuple[Hashable, CallMover] | None = None
    """With the kernel and the extras that it was made for."""
    last_launch: tuple[Hashable, BoundLaunch] = (None, launch_nothing)
    """With all that it was bound to. An allocator tends to give each step the same addresses."""


class PlanCache:
    """Threads may share it: whatever is lost in a race is only worked out again."""

    def __init__(self) -> None:
        self.plans: dict[Traits, CallPlan] = {}
        """By the traits of a layer and of a call. Layers that lie apart share them."""
        self._calls: dict[Hashable, dict[Traits, Call]] = {}
        self._call_count = 0

    def calls_of(self, layer: Hashable) -> dict[Traits, Call]:
        """By their traits. A layer may keep the mapping for as long as it is not empty."""
        return self._calls.get(layer) or {}

    def add_call(self, layer: Hashable, traits: Traits, call: Call) -> None:
        if self._call_count >= _MAX_CALLS:
            self.clear()
        calls = self._calls.setdefault(layer, {})
        calls[traits] = call
        self._call_count += 1
        if self._calls.get(layer) is not calls:  # Another thread has just cleared the cache.
            calls.clear()

    def clear(self) -> None:
        """Each layer then asks its chooser again."""
        forgotten, self.plans, self._calls, self._call_count = self._calls, {}, {}, 0
        for calls in list(forgotten.values()):
            calls.clear()

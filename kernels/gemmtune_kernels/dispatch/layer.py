"""A weight with its epilogue, whose arrays are read once and not on every call."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Self

from gemmtune_kernels.dispatch.arguments import (
    NO_EXTRAS,
    Array,
    Options,
    Parameters,
    as_weight,
    extras_of,
)
from gemmtune_kernels.dispatch.dispatcher import Dispatcher
from gemmtune_kernels.dispatch.launching import identify, launch
from gemmtune_kernels.dispatch.plan_cache import Call
from gemmtune_kernels.dispatch.traits import Traits
from gemmtune_kernels.formats.fp8_activations import Fp8Activations
from gemmtune_kernels.runtime.arrays import framework_of, tracing_test
from gemmtune_kernels.values.arguments import ChoicesParam


class Layer:
    """epilogue((alpha · x @ w.T + beta · c) · channel_scale + bias), from `Client.prepare`.

    Any threads, streams and graphs may use it at once. Its output and its scratch memory come
    from the allocator of `x`, on each call.
    """

    _calls: dict[Traits, Call]
    _weight_address: Callable[[], int] | None = None
    _weight_at = 0

    def __init__(self, dispatcher: Dispatcher, parameters: Parameters, options: Options) -> None:
        """This checks nothing, and is cheap enough to do for a single call."""
        self.dispatcher, self.parameters, self.options = dispatcher, parameters, options
        self._is_tracing = tracing_test()
        if not self._is_tracing():
            self._locate()

    def follow_storage(self) -> Self:
        """For a layer that is kept: sharded models free a weight's storage and allocate it anew."""
        data = as_weight(self.parameters.w).data
        self._weight_address = partial(framework_of(data).address, data)
        self._weight_at = self._weight_address()
        return self

    def __call__(
        self,
        x: Array | Fp8Activations,
        *,
        out: Array | None = None,
        c: Array | None = None,
        offsets: Array | None = None,
        indices: Array | None = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        _choices: ChoicesParam | None = None,
    ) -> Array:
        """Queue the product on the current stream. See `Client.linear` and `grouped_linear`."""
        dispatcher, extras = self.dispatcher, NO_EXTRAS
        if not (out is c is offsets is indices is None and alpha == 1.0 and not beta):
            extras = extras_of(out, c, offsets, indices, alpha, beta, _choices)
        if self._is_tracing():
            traced = dispatcher.ops().linear
            return traced(dispatcher.name, x, self.parameters, self.options, extras)

        if self._weight_address and (weight_at := self._weight_address()) != self._weight_at:
            self._locate()
            self._weight_at = weight_at
        if not (calls := self._calls):  # None has been made yet, or the cache was cleared.
            calls = self._calls = dispatcher.cache.calls_of(self._identity)
        return launch(dispatcher, self._identity, calls, x, self.parameters, extras)

    def __deepcopy__(self, memo: dict[int, object]) -> "Layer":
        """A copy has arrays of its own, and must read their addresses afresh."""
        return Layer(
            self.dispatcher, deepcopy(self.parameters, memo), self.options
        ).follow_storage()

    def _locate(self) -> None:
        self._identity = identify(self.parameters, self.options)
        self._calls = {}

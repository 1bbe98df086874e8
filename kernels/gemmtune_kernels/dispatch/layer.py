"""A weight with its epilogue, and the path of every call from its tokens to the driver.

A call looks up its plan by the traits of its arrays, and repeats its last launch unless an address
or the kernel has changed. Each operation here costs every call time: see `benchmarks/dispatch.py`.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Self

from gemmtune_kernels.dispatch.arguments import (
    NO_EXTRAS,
    Array,
    Extras,
    Options,
    Parameters,
    as_weight,
    inputs_of,
)
from gemmtune_kernels.dispatch.call_plan import CallPlan
from gemmtune_kernels.dispatch.dispatcher import Dispatcher
from gemmtune_kernels.dispatch.memory_checks import is_same_array, refuse_overlap
from gemmtune_kernels.dispatch.plan_cache import Call
from gemmtune_kernels.dispatch.traits import ABSENT, READERS, Place, Traits, read_all
from gemmtune_kernels.formats.dense import DenseWeight
from gemmtune_kernels.formats.fp8_activations import Fp8Activations
from gemmtune_kernels.runtime.arrays import (
    framework_of,
    packed_copy,
    refuse_gradients,
    tracing_test,
)
from gemmtune_kernels.values.arguments import ChoicesParam
from gemmtune_kernels.values.errors import InvalidProblem


class Layer:
    """epilogue((alpha · x @ w.T + beta · c) · channel_scale + bias), from `Client.prepare`.

    Any threads, streams and graphs may use it at once. Its output and its scratch memory come
    from the allocator of `x`, on each call.
    """

    _weight_address: Callable[[], int] | None = None
    _weight_at = 0

    def __init__(self, dispatcher: Dispatcher, parameters: Parameters, options: Options) -> None:
        """This checks nothing, and is cheap enough to do for a single call."""
        self.dispatcher, self.parameters, self.options = dispatcher, parameters, options
        self._is_tracing = is_tracing = tracing_test()
        if not is_tracing():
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
        extras, extras_place = NO_EXTRAS, None
        if not (out is c is offsets is indices is None and alpha == 1.0 and not beta):
            addend = c if beta else None
            extras = Extras(out, addend, offsets, indices, float(alpha), float(beta), _choices)
            if beta and c is None:
                raise InvalidProblem(f"beta is {beta}, but there is no c to add")
        if self._is_tracing():
            name, ops = self.dispatcher.name, self.dispatcher.ops()
            return ops.linear(name, x, self.parameters, self.options, extras)

        if self._weight_address and (weight_at := self._weight_address()) != self._weight_at:
            self._locate()
            self._weight_at = weight_at
        x_place, traits = READERS[type(x)](x)
        if extras is not NO_EXTRAS:
            extras_place, traits = _read_extras(extras, traits)
        call = self._calls.get(traits) or self._add_call(traits, x, extras)
        plan = call.plan
        if plan.is_grad_enabled():
            refuse_gradients(x, c, *self.parameters)
        if plan.selection is None:
            return self._multiply_copies(plan, x, extras)

        if out is None:
            out = plan.allocate_out()
        stream, scratch_at = plan.current_stream(), 0
        kernel = plan.selection.kernel_to_launch(stream)
        if scratch_bytes := plan.token_bytes + kernel.workspace_bytes:
            # It is freed on return, and the allocator then reuses it only in this stream's order.
            scratch = plan.allocate_scratch(scratch_bytes)
            scratch_at = plan.address(scratch)
        wanted = (kernel, extras_place, x_place, plan.address(out), scratch_at, stream)
        bound_to, launch = call.last_launch
        if wanted != bound_to:
            self._check_out(x, extras)
            made = call.last_mover
            if made is None or made[0] != wanted[:2]:
                mover = plan.mover(kernel, x, self.parameters, extras, out)
                made = call.last_mover = (wanted[:2], mover)
            launch = made[1](*wanted[2:])
            call.last_launch = (wanted, launch)
        launch()
        return out

    def __deepcopy__(self, memo: dict[int, object]) -> "Layer":
        """A copy has arrays of its own, and must read their addresses afresh."""
        return Layer(
            self.dispatcher, deepcopy(self.parameters, memo), self.options
        ).follow_storage()

    def _locate(self) -> None:
        w, bias, scale = self.parameters
        self._readings = readings = (
            READERS[type(w)](w),
            ABSENT if bias is None else READERS[type(bias)](bias),
            ABSENT if scale is None else READERS[type(scale)](scale),
        )
        self._calls = self.dispatcher.cache.calls_of((readings, self.options))

    def _add_call(self, traits: Traits, x: Array, extras: Extras) -> Call:
        dispatcher, cache = self.dispatcher, self.dispatcher.cache
        layer = (self._readings, self.options)
        alike = (*(each for _, each in self._readings), self.options, traits)
        if (plan := cache.plans.get(alike)) is None:
            plan = CallPlan(dispatcher.chooser, x, self.parameters, self.options, extras)
            if plan.prologue:
                dispatcher.load([plan.prologue.kernel], plan.ordinal, plan.current_stream())
            cache.plans[alike] = plan
        call = cache.calls_of(layer).get(traits)
        if call is None:
            cache.add_call(layer, traits, call := Call(plan))
        self._calls = cache.calls_of(layer)
        return call

    def _check_out(self, x: Array | Fp8Activations, extras: Extras) -> None:
        if extras.out is not None:
            in_place = extras.c is not None and is_same_array(extras.c, extras.out)
            others = extras._replace(c=None) if in_place else extras
            refuse_overlap(extras.out, inputs_of(x, self.parameters, others))

    def _multiply_copies(self, plan: CallPlan, x: Array, extras: Extras) -> Array:
        """Pack what no kernel can read in place. If nothing needs that, D is empty."""
        if not plan.copies:
            return plan.allocate_out() if extras.out is None else extras.out
        self._check_out(x, extras)
        arguments = {"x": x, **self.parameters._asdict(), **extras._asdict()}
        options = self.options._replace(pdl=False)  # It would read weights that are being copied.
        if isinstance(w := arguments["w"], DenseWeight):
            arguments["w"], options = w.data, options._replace(gate_up=w.gate_up or options.gate_up)
        for name, dtype in plan.copies.items():
            if name == "c" and extras.out is not None:  # Only D is sure to lie as D does.
                extras.out[...] = extras.c
                arguments[name] = extras.out
            else:
                arguments[name] = packed_copy(arguments[name], dtype)
        parameters = Parameters(*map(arguments.pop, Parameters._fields))
        arguments["_choices"] = arguments.pop("choices")
        return Layer(self.dispatcher, parameters, options)(**arguments)


def _read_extras(extras: Extras, x_traits: Traits) -> tuple[Place, Traits]:
    """Their place leaves `out` out, since a launch can be moved to another."""
    out, c, offsets, indices, alpha, beta, choices = extras
    _, out_traits = ABSENT if out is None else READERS[type(out)](out)
    places, traits = ABSENT if c is offsets is indices is None else read_all(c, offsets, indices)
    return (places, alpha, beta, choices), (x_traits, out_traits, traits)

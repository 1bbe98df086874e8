"""The path of every call, from its tokens to the driver.

A call looks up its plan by the traits of its arrays, and repeats its last launch unless an address
or the kernel has changed. Each operation here costs every call time: see `benchmarks/dispatch.py`.
So plain tuples may stand for `Parameters` and `Options`, which take longer to make.
"""

from typing import Any

from gemmtune_kernels.dispatch.arguments import (
    NO_EXTRAS,
    Array,
    Extras,
    Options,
    Parameters,
    inputs_of,
)
from gemmtune_kernels.dispatch.call_plan import CallPlan
from gemmtune_kernels.dispatch.dispatcher import Dispatcher
from gemmtune_kernels.dispatch.memory_checks import is_same_array, refuse_overlap
from gemmtune_kernels.dispatch.plan_cache import Call
from gemmtune_kernels.dispatch.traits import ABSENT, READERS, Reading, Traits, read_all
from gemmtune_kernels.formats.dense import DenseWeight
from gemmtune_kernels.runtime.arrays import packed_copy, refuse_gradients, tracing_test

Fields = tuple[Any, ...]
Identity = tuple[Reading, Reading, Reading, Fields]
"""A layer's parameters as they were read, and its options. It holds no array."""


def multiply(
    dispatcher: Dispatcher,
    x: Array,
    parameters: Fields,
    options: Fields,
    extras: Extras = NO_EXTRAS,
) -> Array:
    """One call of a layer that nobody has prepared."""
    if tracing_test()():
        traced = dispatcher.ops().linear
        return traced(dispatcher.name, x, Parameters(*parameters), Options(*options), extras)
    layer = identify(parameters, options)
    return launch(dispatcher, layer, dispatcher.cache.calls_of(layer), x, parameters, extras)


def identify(parameters: Fields, options: Fields) -> Identity:
    w, bias, scale = parameters
    return (
        READERS[type(w)](w),
        ABSENT if bias is None else READERS[type(bias)](bias),
        ABSENT if scale is None else READERS[type(scale)](scale),
        options,
    )


def launch(
    dispatcher: Dispatcher,
    layer: Identity,
    calls: dict[Traits, Call],
    x: Array,
    parameters: Fields,
    extras: Extras,
) -> Array:
    """`calls` are those that the dispatcher's cache has for the layer."""
    x_place, traits = READERS[type(x)](x)
    out = extras_place = None
    if extras is not NO_EXTRAS:
        out, (extras_place, traits) = extras.out, _read_extras(extras, traits)
    call = calls.get(traits) or _add_call(dispatcher, layer, traits, x, parameters, extras)
    plan = call.plan
    if plan.is_grad_enabled():
        refuse_gradients(x, extras.c, *parameters)
    if plan.selection is None:
        return _multiply_copies(dispatcher, plan, x, parameters, Options(*layer[-1]), extras)

    if out is None:
        out = plan.allocate_out()
    stream, scratch_at = plan.current_stream(), 0
    kernel = plan.selection.kernel_to_launch(stream)
    if scratch_bytes := plan.token_bytes + kernel.workspace_bytes:
        # It is freed on return, and the allocator then reuses it only in this stream's order.
        scratch = plan.allocate_scratch(scratch_bytes)
        scratch_at = plan.address(scratch)
    wanted = (kernel, extras_place, x_place, plan.address(out), scratch_at, stream)
    bound_to, bound = call.last_launch
    if wanted != bound_to:
        _check_out(x, parameters, extras)
        made = call.last_mover
        if made is None or made[0] != wanted[:2]:
            mover = plan.mover(kernel, x, Parameters(*parameters), extras, out)
            made = call.last_mover = (wanted[:2], mover)
        bound = made[1](*wanted[2:])
        call.last_launch = (wanted, bound)
    bound()
    return out


def _read_extras(extras: Extras, x_traits: Traits) -> Reading:
    """Their place leaves `out` out, since a launch can be moved to another."""
    out, c, offsets, indices, alpha, beta, choices = extras
    _, out_traits = ABSENT if out is None else READERS[type(out)](out)
    places, traits = ABSENT if c is offsets is indices is None else read_all(c, offsets, indices)
    return (places, alpha, beta, choices), (x_traits, out_traits, traits)


def _add_call(
    dispatcher: Dispatcher,
    layer: Identity,
    traits: Traits,
    x: Array,
    parameters: Fields,
    extras: Extras,
) -> Call:
    cache, options = dispatcher.cache, Options(*layer[-1])
    alike = (*(each for _, each in layer[:-1]), options, traits)
    if (plan := cache.plans.get(alike)) is None:
        plan = CallPlan(dispatcher.chooser, x, Parameters(*parameters), options, extras)
        if plan.prologue:
            dispatcher.load([plan.prologue.kernel], plan.ordinal, plan.current_stream())
        cache.plans[alike] = plan
    cache.add_call(layer, traits, call := Call(plan))
    return call


def _check_out(x: Array, parameters: Fields, extras: Extras) -> None:
    if extras.out is not None:
        in_place = extras.c is not None and is_same_array(extras.c, extras.out)
        others = extras._replace(c=None) if in_place else extras
        refuse_overlap(extras.out, inputs_of(x, Parameters(*parameters), others))


def _multiply_copies(
    dispatcher: Dispatcher,
    plan: CallPlan,
    x: Array,
    parameters: Fields,
    options: Options,
    extras: Extras,
) -> Array:
    """Pack what no kernel can read in place. If nothing needs that, D is empty."""
    if not plan.copies:
        return plan.allocate_out() if extras.out is None else extras.out
    _check_out(x, parameters, extras)
    arguments = {"x": x, **Parameters(*parameters)._asdict(), **extras._asdict()}
    options = options._replace(pdl=False)  # It would read weights that are being copied.
    if isinstance(w := arguments["w"], DenseWeight):
        arguments["w"], options = w.data, options._replace(gate_up=w.gate_up or options.gate_up)
    for name, dtype in plan.copies.items():
        if name == "c" and extras.out is not None:  # Only D is sure to lie as D does.
            extras.out[...] = extras.c
            arguments[name] = extras.out
        else:
            arguments[name] = packed_copy(arguments[name], dtype)
    x, parameters = arguments.pop("x"), tuple(map(arguments.pop, Parameters._fields))
    return multiply(dispatcher, x, parameters, options, Extras(**arguments))

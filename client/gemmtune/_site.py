"""What is done for every call of one signature, worked out at the first."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

from gemmtune import _arguments
from gemmtune._arguments import Array
from gemmtune._route import Route
from gemmtune._router import Router, token_scaling
from gemmtune._signature import Layouts, Signature, lay_out
from gemmtune._storage import Storage, describe_weight
from gemmtune._weight_table import WeightTable
from gemmtune_kernels.context import Context
from gemmtune_kernels.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.errors import InvalidProblem
from gemmtune_kernels.layout import Activation, MatrixLayout, Scaling
from gemmtune_kernels.runtime import devices
from gemmtune_kernels.runtime.arrays import TORCH, ArrayView, framework_of, view_of
from gemmtune_kernels.weights import (
    Fp8Activations,
    QuantisedWeight,
    activations,
)

Extras = tuple[Array, Array, Array, Array, Array, Array]
"""bias, channel_scale, c, out, offsets and indices. Each may be None."""
Options = tuple[str | None, object, bool, bool]
"""epilogue, out_dtype, batch_invariant and allow_tf32."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Site:
    route: Route | None
    """None if D is empty, or if there are copies to make first."""
    copies: dict[str, str]
    """The arguments to pack, and the type that each is to have."""
    m: int
    strides: tuple[int, int, int, int]
    """Of A, B, C and D."""
    fp8_weights: bool
    quantise: Callable[[Array, int, bool], Fp8Activations] | None
    """Takes x, the stream and pdl, where x is to be turned into FP8."""
    allocate_out: Callable[[], Array]
    address_of: Callable[[Array], int]
    current_stream: Callable[[], int]
    is_grad_enabled: Callable[[], bool]


def make_site(x: Any, w: Any, extras: Extras, options: Options, router: Router) -> Site:
    w_view, storage = _describe_weights(w, gated=options[0] == Activation.GATED_SILU)
    views = (None if array is None else view_of(array) for array in extras)
    call = Signature._make((_describe_tokens(x, storage), w_view, *views, storage, *options))
    layouts = lay_out(call)
    ordinal, scaling = call.x.ordinal, storage.scaling
    context = Context(devices.gpu_info(ordinal).device_class)
    problem = layouts.problem(context)
    if token_scaling(problem) is Scaling.TENSOR and call.batch_invariant:
        raise InvalidProblem("one FP8 scale for all tokens depends on the batch: use finer scales")

    route = quantise = None
    if not problem.empty and not layouts.copies:
        if scaling and context.device.has_fp8 and _is_quantisable(layouts.a):
            all_fp8 = _with_fp8_activations(layouts)
            if router.can_run(all_fp8.problem(context)):
                quantise = _quantiser(call.x, token_scaling(problem) or scaling, router)
                layouts, problem = all_fp8, context.problem
        route = router.route(problem, ordinal)

    _, a, b, c, d, out_shape, copies = layouts
    framework = framework_of(x.data if isinstance(x, Fp8Activations) else x)
    return Site(
        route=route,
        copies={} if problem.empty else copies,
        m=problem.m,
        strides=(a.stride, b.stride, (c or d).stride, d.stride),
        fp8_weights=scaling is not None,
        quantise=quantise,
        allocate_out=_arguments.allocator(framework, out_shape, d.element, ordinal),
        address_of=methodcaller("data_ptr") if framework is TORCH else attrgetter("data.ptr"),
        current_stream=partial(framework.stream, ordinal),
        is_grad_enabled=TORCH.module.is_grad_enabled if framework is TORCH else lambda: False,
    )


def _describe_tokens(x: Any, storage: Storage) -> ArrayView:
    if not isinstance(x, Fp8Activations):
        view = view_of(x)
        if view.dtype is Element.E4M3:
            raise InvalidProblem("FP8 tokens need their scales: pass gemmtune.Fp8Activations")
        return view
    if x.scaling != storage.scaling:
        theirs = f"{storage.scaling} scales" if storage.scaling else "no FP8 scales"
        raise InvalidProblem(f"x has FP8 {x.scaling} scales, but w has {theirs}")
    return view_of(x.data)._replace(address=x.matrix_param().address, dtype=Element.E4M3)


def _describe_weights(w: Any, gated: bool) -> tuple[ArrayView, Storage]:
    in_table = isinstance(w, WeightTable)
    matrix = w.matrices[0] if in_table else w
    if isinstance(matrix, QuantisedWeight):
        matrix.check_epilogue(gated)
    return (w.view, w.storage) if in_table else describe_weight(w)


def _quantiser(
    view: ArrayView, scaling: Scaling, router: Router
) -> Callable[[Array, int, bool], Fp8Activations]:
    sources = activations.kernel_sources(Element(view.dtype), scaling)

    def quantise(x: Array, stream: int, pdl: bool) -> Fp8Activations:
        router.load(sources, view.ordinal, stream)
        return activations.quantise_activations(x.reshape(-1, view.shape[-1]), scaling, pdl=pdl)

    return quantise


def _is_quantisable(a: MatrixLayout) -> bool:
    return a.element in HALF_ELEMENTS and a.cols > 0 and a.cols % activations.K_MULTIPLE == 0


def _with_fp8_activations(layouts: Layouts) -> Layouts:
    """A as the quantiser writes it."""
    return layouts._replace(a=replace(layouts.a, element=Element.E4M3, ld=None, address=0))

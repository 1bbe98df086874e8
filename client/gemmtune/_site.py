"""What is done for every call of one signature, worked out once."""

from dataclasses import replace
from typing import NamedTuple

from gemmtune._route import Route
from gemmtune._router import Router
from gemmtune._signature import Layouts, Signature, lay_out
from gemmtune_kernels.context import Context
from gemmtune_kernels.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.errors import InvalidProblem
from gemmtune_kernels.layout import MatrixLayout, Scaling
from gemmtune_kernels.plan import KernelSource
from gemmtune_kernels.runtime import devices
from gemmtune_kernels.weights import activations


class Site(NamedTuple):
    route: Route | None
    """None if D is empty, or if there are copies to make first."""
    m: int
    a_stride: int
    b_stride: int
    c_stride: int
    d_stride: int
    quantiser: tuple[KernelSource, ...]
    """The kernels that turn x into FP8, where it is to be."""
    out_shape: tuple[int, ...]
    out_dtype: Element
    copies: dict[str, str]


def make_site(call: Signature, router: Router) -> Site:
    layouts = lay_out(call)
    ordinal, scaling = call.x.ordinal, call.storage.scaling
    context = Context(devices.gpu_info(ordinal).device_class)
    problem = layouts.problem(context)
    if scaling is Scaling.TENSOR and call.batch_invariant:
        raise InvalidProblem("one FP8 scale for all tokens depends on the batch: use finer scales")

    route = None
    quantiser: tuple[KernelSource, ...] = ()
    if not problem.empty and not layouts.copies:
        if scaling and context.device.has_fp8 and _is_quantisable(layouts.a):
            all_fp8 = _with_fp8_activations(layouts).problem(context)
            if router.can_run(all_fp8):
                problem = all_fp8
                quantiser = activations.kernel_sources(layouts.a.element, scaling)
        route = router.route(problem, ordinal)
    _, a, b, c, d, out_shape, copies = layouts
    strides = a.stride, b.stride, (c or d).stride, d.stride
    return Site(
        route, d.rows, *strides, quantiser, out_shape, d.element, {} if problem.empty else copies
    )


def _is_quantisable(a: MatrixLayout) -> bool:
    return a.element in HALF_ELEMENTS and a.cols > 0 and a.cols % activations.K_MULTIPLE == 0


def _with_fp8_activations(layouts: Layouts) -> Layouts:
    """A as the quantiser writes it."""
    return layouts._replace(a=replace(layouts.a, element=Element.E4M3, ld=None, address=0))

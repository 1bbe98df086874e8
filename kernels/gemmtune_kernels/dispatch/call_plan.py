"""What is done for every call with one set of traits, worked out at the first."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gemmtune_kernels.backends.prepared import PreparedKernel
from gemmtune_kernels.dispatch import signature
from gemmtune_kernels.dispatch.arguments import (
    Array,
    Extras,
    Options,
    Parameters,
    as_weight,
    inputs_of,
)
from gemmtune_kernels.dispatch.chooser import Chooser, Selection
from gemmtune_kernels.dispatch.memory_checks import require_memory
from gemmtune_kernels.dispatch.overlap import Overlap, overlap_of
from gemmtune_kernels.dispatch.quantiser import Quantiser
from gemmtune_kernels.dispatch.reorderer import Reorderer, reordered
from gemmtune_kernels.dispatch.routing import bind_sort
from gemmtune_kernels.dispatch.signature import Layouts, Signature
from gemmtune_kernels.dispatch.traits import Place
from gemmtune_kernels.formats.fp8_activations import Fp8Activations
from gemmtune_kernels.formats.scaled import K_MULTIPLE
from gemmtune_kernels.formats.weight import ActivationScheme, Weight
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime import devices
from gemmtune_kernels.runtime.arrays import framework_of
from gemmtune_kernels.runtime.functions import BoundLaunch
from gemmtune_kernels.values.arguments import NO_SCALES, MatrixParam, Operands
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.values.layout import Order
from gemmtune_kernels.values.rounding import round_up

CallMover = Callable[[Place, int, int, int], BoundLaunch]
"""Gives a call's launches for x's place, the addresses of out and the scratch, and a stream."""


class CallPlan:
    """It holds no array and no address, so all layers with the same traits share it."""

    def __init__(
        self, chooser: Chooser, x: Array, parameters: Parameters, options: Options, extras: Extras
    ) -> None:
        call = signature.of_call(x, parameters, options, extras)
        require_memory(
            inputs_of(x, parameters, extras) | {"out": [] if extras.out is None else [extras.out]}
        )
        layouts, ordinal = signature.lay_out(call), call.x.ordinal
        self.ordinal, self._pdl = ordinal, options.pdl
        self._source_rows = math.prod(call.x.shape[:-1])

        self.prologue: Quantiser | Reorderer | None = None
        """A launch that first writes the tokens to the scratch memory, as the weight wants them."""
        if call.weight.column_order is not None:
            self.prologue = Reorderer(layouts.a, ordinal)
            layouts = layouts._replace(a=reordered(layouts.a))
        elif scheme := _scheme_to_apply(call, layouts, chooser):
            tokens = replace(layouts.a, rows=self._source_rows)  # Not only those gathered.
            self.prologue = Quantiser(tokens, scheme, ordinal)
            layouts = _with_quantised_tokens(layouts, scheme)
        self.token_bytes = self.prologue.scratch_bytes if self.prologue else 0

        problem = layouts.problem()
        self.copies = {} if problem.empty else layouts.copies
        """The arguments to pack first, and the type that each is to have."""
        self.selection: Selection | None = None
        """None if D is empty, or if there are copies to make."""
        if not (problem.empty or self.copies):
            self.selection = chooser.select(problem, ordinal)
        self._m, self._group_rows = problem.m, layouts.group_rows
        matrices = (layouts.a, layouts.b, layouts.c or layouts.d, layouts.d)
        self._strides = [matrix.stride for matrix in matrices]

        framework = framework_of(x.data if isinstance(x, Fp8Activations) else x)
        self.allocate_out = framework.allocator(layouts.d.element, ordinal, *layouts.out_shape)
        self.allocate_scratch = framework.allocator("uint8", ordinal)
        self.address = framework.address
        self.current_stream = framework.stream_getter(ordinal)
        self.is_grad_enabled = framework.is_grad_enabled

    def mover(
        self, kernel: PreparedKernel, x: Array, parameters: Parameters, extras: Extras, out: Array
    ) -> CallMover:
        overlap = overlap_of(self._pdl, self.prologue, extras.choices, kernel)
        operands = self._operands(x, parameters, extras, out)
        operands.sets_up_early = overlap.sets_up_early
        operands.routing_is_settled = overlap.routing_is_settled
        if extras.choices and overlap.gemm_sorts:
            operands.choices = extras.choices
        move = self._from_tokens(kernel, operands, x, as_weight(parameters.w), overlap)
        if not (extras.choices and overlap.launches_sort):
            return move
        rows = (self._at(extras.offsets), self._at(extras.indices))
        sort = partial(bind_sort, extras.choices, *rows, self.ordinal, pdl=overlap.sort_pdl)
        return lambda x_at, out_at, scratch, stream: _in_turn(
            sort(stream), move(x_at, out_at, scratch, stream)
        )

    def _operands(self, x: Array, parameters: Parameters, extras: Extras, out: Array) -> Operands:
        weight = as_weight(parameters.w)
        a_stride, b_stride, c_stride, d_stride = self._strides
        offsets_at, indices_at = self._at(extras.offsets), self._at(extras.indices)
        tokens, token_scales = x, NO_SCALES
        if isinstance(x, Fp8Activations):
            tokens, token_scales = x.data, x.scale_param()
        operands = Operands(
            m=self._m,
            a=MatrixParam(self._at(tokens), a_stride, offsets_at, indices_at, self._source_rows),
            b=MatrixParam(self._at(weight.data), b_stride, rows=self._group_rows),
            d=MatrixParam(self._at(out), d_stride, offsets_at),
            u=token_scales,
            v=weight.scale_param(),
            bias=self._at(parameters.bias),
            channel_scale=self._at(parameters.channel_scale),
            alpha=extras.alpha,
        )
        if extras.c is not None:
            operands.c = MatrixParam(self._at(extras.c), c_stride, offsets_at)
            operands.beta = extras.beta
        return operands

    def _from_tokens(
        self, kernel: PreparedKernel, operands: Operands, x: Array, weight: Weight, overlap: Overlap
    ) -> CallMover:
        """The GEMM, behind the launch that prepares its tokens if it needs one."""
        if isinstance(prologue := self.prologue, Reorderer):
            order = self._at(weight.column_order)
            return _after_reordering(kernel, operands, overlap, prologue, order)
        if isinstance(prologue, Quantiser):
            input_scale = self._at(weight.input_scale)
            return _after_quantising(kernel, operands, overlap, prologue, input_scale)
        move = kernel.mover(operands, overlap.gemm_pdl)
        if isinstance(x, Fp8Activations):
            return lambda x_place, *rest: move(*x_place, *rest)
        return lambda x_at, *rest: move(x_at, 0, *rest)

    @staticmethod
    def _at(array: Array | None) -> int:
        return 0 if array is None else framework_of(array).address(array)


def _after_quantising(
    kernel: PreparedKernel,
    operands: Operands,
    overlap: Overlap,
    quantiser: Quantiser,
    input_scale: int,
) -> CallMover:
    """The scratch memory holds the quantised tokens, their scales, and then the workspace."""
    operands.u = quantiser.scales_in(0)
    scales_offset, pdl = operands.u.address, overlap.prologue_pdl
    move = kernel.mover(operands, overlap.gemm_pdl)

    def move_both(x: int, out: int, scratch: int, stream: int) -> BoundLaunch:
        scales, workspace = scratch + scales_offset, scratch + quantiser.scratch_bytes
        quantise = quantiser.bind(x, scratch, scales, input_scale, stream, pdl)
        return _in_turn(quantise, move(scratch, scales, out, workspace, stream))

    return move_both


def _after_reordering(
    kernel: PreparedKernel, operands: Operands, overlap: Overlap, reorderer: Reorderer, order: int
) -> CallMover:
    """The scratch memory holds the reordered tokens, and then the workspace."""
    source, pdl = operands.a, overlap.prologue_pdl
    operands.a = source._replace(indices=0, rows=operands.m)
    move = kernel.mover(operands, overlap.gemm_pdl)

    def move_both(x: int, out: int, scratch: int, stream: int) -> BoundLaunch:
        reorder = reorderer.bind(source._replace(address=x), scratch, order, stream, pdl)
        return _in_turn(reorder, move(scratch, 0, out, scratch + reorderer.scratch_bytes, stream))

    return move_both


def _in_turn(first: BoundLaunch, second: BoundLaunch) -> BoundLaunch:
    def launch() -> None:
        first()
        second()

    return launch


def launched_problem(call: Signature, chooser: Chooser) -> Problem:
    layouts = signature.lay_out(call)
    if call.weight.column_order is not None:
        return layouts._replace(a=reordered(layouts.a)).problem()
    scheme = _scheme_to_apply(call, layouts, chooser)
    return (_with_quantised_tokens(layouts, scheme) if scheme else layouts).problem()


def _scheme_to_apply(
    call: Signature, layouts: Layouts, chooser: Chooser
) -> ActivationScheme | None:
    """The weight's, unless the tokens are quantised already or no kernel could take them so."""
    a, scheme = layouts.a, call.weight.activation_scheme
    fits = (
        a.element in HALF_ELEMENTS
        and a.cols > 0
        and (a.cols + call.weight.padding) % K_MULTIPLE == 0
    )
    if not (scheme and fits):
        return None
    if scheme.element is Element.E4M3 and not devices.gpu_info(call.x.ordinal).device_class.has_fp8:
        return None
    problem = _with_quantised_tokens(layouts, scheme).problem()
    return scheme if not problem.empty and chooser.can_run(problem) else None


def _with_quantised_tokens(layouts: Layouts, scheme: ActivationScheme) -> Layouts:
    """A as the quantiser writes it. The zeros that end its rows meet the weight's padding."""
    operation, k = layouts.operation, round_up(layouts.a.cols, K_MULTIPLE)
    return layouts._replace(
        operation=replace(operation, scaling=operation.scaling and scheme.scaling),
        a=replace(layouts.a, element=scheme.element, order=Order.ROW, cols=k, ld=None, address=0),
        b=replace(layouts.b, rows=k),
    )

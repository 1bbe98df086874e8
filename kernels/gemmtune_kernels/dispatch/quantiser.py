"""The launch that makes 8-bit tokens from 16-bit ones. No token's values reach another's scale."""

import math
import struct
from dataclasses import replace
from functools import cache

from gemmtune_kernels.dispatch.arguments import Array
from gemmtune_kernels.dispatch.memory_checks import address_of
from gemmtune_kernels.formats.fp8_activations import (
    Fp8Activations,
    token_scale_param,
    token_scales_shape,
)
from gemmtune_kernels.formats.scaled import K_MULTIPLE, parse_scaling
from gemmtune_kernels.formats.weight import ActivationScheme, Weight
from gemmtune_kernels.runtime import devices
from gemmtune_kernels.runtime.arrays import ArrayView, framework_of, packed_copy, view_of
from gemmtune_kernels.runtime.auxiliary import Prologue
from gemmtune_kernels.runtime.functions import BoundLaunch, Geometry
from gemmtune_kernels.values.arguments import ScaleParam
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, SCALED_ELEMENTS, Element
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import (
    FP8_BLOCK,
    MAX_ALIGNMENT_BYTES,
    MatrixLayout,
    Order,
    Scaling,
)
from gemmtune_kernels.values.plan import KernelSource
from gemmtune_kernels.values.rounding import ceil_div, round_up

_ARGUMENTS = struct.Struct("<QqQQQ6i")
_BLOCK_THREADS = 256
_MAX_ROW_THREADS = 1024
_SHARED_BYTES = 4 * 32
SCRATCH_ALIGNMENT_BYTES = 256
_DYNAMIC = {
    "tensor": ActivationScheme(Element.E4M3, Scaling.CHANNEL),
    "channel": ActivationScheme(Element.E4M3, Scaling.CHANNEL),
    "block": ActivationScheme(Element.E4M3, Scaling.BLOCK),
}


class Quantiser:
    """The launch for tokens of one row-major layout. It pads their codes' rows with zeros."""

    def __init__(self, tokens: MatrixLayout, scheme: ActivationScheme, ordinal: int) -> None:
        if scheme.element not in SCALED_ELEMENTS:
            raise InvalidProblem(
                f"gemmtune quantises tokens to e4m3 or i8, not to {scheme.element}"
            )
        m, k = tokens.rows, round_up(tokens.cols, K_MULTIPLE)
        self.kernel = quantising_kernel(tokens.element, scheme.element, scheme.scaling)
        self._tokens, self._scheme, self._ordinal = tokens, scheme, ordinal
        if scheme.scaling is Scaling.BLOCK:
            runs = m * round_up(k, FP8_BLOCK) // K_MULTIPLE
            self._geometry = Geometry(ceil_div(runs, _BLOCK_THREADS), _BLOCK_THREADS, _SHARED_BYTES)
        else:
            threads = min(round_up(k // K_MULTIPLE, 32), _MAX_ROW_THREADS)
            self._geometry = Geometry(m, threads, _SHARED_BYTES)

        self._scales = token_scale_param(0, scheme.scaling, m)
        self._code_bytes = round_up(m * k, SCRATCH_ALIGNMENT_BYTES)
        scale_bytes = 4 * math.prod(token_scales_shape(scheme.scaling, m, k))
        self.scratch_bytes = self._code_bytes + round_up(scale_bytes, SCRATCH_ALIGNMENT_BYTES)
        """For the packed codes, and then their scales."""

    def scales_in(self, scratch: int) -> ScaleParam:
        return self._scales._replace(address=scratch + self._code_bytes)

    def bind(
        self, x: int, codes: int, scales: int, input_scale: int, stream: int, pdl: bool
    ) -> BoundLaunch:
        """The first four are addresses. `input_scale` is zero unless the scheme is static."""
        tokens = self._tokens
        arguments = _ARGUMENTS.pack(
            x,
            tokens.stride,
            codes,
            scales,
            input_scale,
            self._scheme.power_of_two,
            tokens.rows,
            tokens.cols,
            tokens.cols if tokens.alignment_bytes == MAX_ALIGNMENT_BYTES else 0,
            self._scales.row_stride,
            self._scales.k_stride,
        )
        return self.kernel.bind(self._ordinal, stream, self._geometry, arguments, pdl=pdl)


def token_scheme(scaling: str | Weight) -> ActivationScheme:
    """A weight's own scheme, or dynamic scales for weights that are scaled so."""
    if not isinstance(scaling, Weight):
        # A compiler can follow the lookup, and not the parser.
        return _DYNAMIC.get(str(scaling)) or _DYNAMIC[parse_scaling(scaling)]
    if not (scheme := scaling.activation_scheme):
        raise InvalidProblem("this weight takes its tokens as they are, so pass it 16-bit ones")
    if scheme.element != "e4m3":
        raise InvalidProblem(
            f"a layer makes {scheme.element} tokens itself, so pass it 16-bit ones"
        )
    return scheme


def quantise(x: Array, scheme: ActivationScheme, input_scale: Array, pdl: bool) -> Fp8Activations:
    """On the caller's current stream."""
    framework, view = framework_of(x), view_of(x)
    _require_quantisable(view)
    ordinal, element, (m, k) = view.ordinal, Element(view.dtype), view.shape
    tokens = MatrixLayout(element, Order.ROW, m, k, ld=view.strides[0], address=address_of("x", x))
    if view.strides[1] != 1:
        x = packed_copy(x, element)
        tokens = replace(tokens, ld=None, address=framework.address(x))
    if input_scale is not None and view_of(input_scale).ordinal != ordinal:
        raise InvalidProblem(f"x is on GPU {ordinal}, but the weight is not")

    data = framework.empty((m, k), "uint8", ordinal)
    scales = framework.empty(token_scales_shape(scheme.scaling, m, k), Element.FP32, ordinal)
    Quantiser(tokens, scheme, ordinal).bind(
        tokens.address,
        framework.address(data),
        framework.address(scales),
        address_of("input_scale", input_scale),
        framework.stream(ordinal),
        pdl,
    )()
    return Fp8Activations(data, scales, scheme.scaling)


@cache
def quantising_kernel(element: Element, code: Element, scaling: Scaling | None) -> Prologue:
    symbol = "quantise_blocks" if scaling is Scaling.BLOCK else "quantise_rows"
    defines = (("CODE", list(Element).index(code)), ("ELEMENT", list(Element).index(element)))
    return Prologue(KernelSource("ops/quantise.cu", symbol, defines), f"{_ARGUMENTS.size}s")


def _require_quantisable(x: ArrayView) -> None:
    if x.dtype not in HALF_ELEMENTS or len(x.shape) != 2:
        raise InvalidProblem(f"tokens must be bf16 or fp16 [m, k], not {x.dtype} {list(x.shape)}")
    instead = "pass the layer its 16-bit tokens instead"
    if not x.shape[1] or x.shape[1] % K_MULTIPLE:
        raise InvalidProblem(
            f"FP8 activations need k to be a multiple of {K_MULTIPLE}, not {x.shape[1]}: {instead}"
        )
    device = devices.gpu_info(x.ordinal).device_class
    if not device.has_fp8:
        raise InvalidProblem(f"sm_{device.arch} has no FP8 units: {instead}")

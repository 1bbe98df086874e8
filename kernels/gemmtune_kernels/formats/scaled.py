"""What FP8 and int8 have in common: a plain matrix of bytes, with fp32 scales beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cache, cached_property
from typing import Any, ClassVar, Self

from gemmtune_kernels.formats.biases import interleaved_bias, sharded_bias
from gemmtune_kernels.formats.elements import FULL_SCALE, decode, encode
from gemmtune_kernels.formats.format import Format, WeightDesc
from gemmtune_kernels.formats.matrices import (
    interleaved,
    require_array,
    require_fp32,
    require_weight_shape,
    type_name,
    zero_padded,
)
from gemmtune_kernels.formats.scales import ScaleGrid, Shape
from gemmtune_kernels.formats.weight import (
    GATE_UP_CODES,
    ActivationScheme,
    QuantisedWeight,
    Span,
    checked_gate_up,
    checked_input_scale,
    checked_spans,
    header_choice,
    largest_input_scale,
    packed_address,
)
from gemmtune_kernels.formats.workbench import workbench
from gemmtune_kernels.values.arguments import ScaleParam
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import FP8_BLOCK, GATE_INTERLEAVE, GateUp, Scaling, parse_choice
from gemmtune_kernels.values.rounding import round_up

K_MULTIPLE = 16
"""TMA reads only rows of whole 16 bytes, and so 8-bit weights and tokens are padded to this."""

_SCALINGS = (Scaling.TENSOR, Scaling.CHANNEL, Scaling.BLOCK)
"""In the order that saved headers use."""
_LEAST_MAGNITUDE = 1e-30


def parse_scaling(value: object) -> Scaling:
    return parse_choice("scaling", value, Scaling)


def scales_shape(scaling: Scaling, n: int, k: int, interleaved: bool = False) -> Shape:
    """For one matrix."""
    return _grid(scaling, interleaved).shape(n, k)


def _grid(scaling: Scaling, interleaved: bool = False) -> ScaleGrid:
    if scaling is Scaling.BLOCK:
        return ScaleGrid(FP8_BLOCK, FP8_BLOCK, interleaved=interleaved)
    return ScaleGrid(1 if scaling is Scaling.CHANNEL else None, None)


class ScaledFormat(Format):
    layout = "scaled"
    quantised = True
    default_scaling: Scaling
    array_types: tuple[str, ...]
    """Those that an array of its elements may have. `quantise` gives the first."""

    def require_elements(self, name: str, array: Any) -> None:
        require_array(name, array)
        if type_name(array) not in self.array_types:
            kinds = " or ".join(reversed(self.array_types))
            raise InvalidProblem(f"{name} must be {kinds}, not {type_name(array)}")

    def weight_scales(self, weight: WeightDesc) -> ScaleGrid:
        return _grid(parse_scaling(weight.scaling), weight.gate_up is GateUp.INTERLEAVED)

    def token_scales(self, weight: WeightDesc) -> ScaleGrid | None:
        if weight.a_dtype is not self.element:
            return None
        if weight.scaling is Scaling.BLOCK:
            return ScaleGrid(1, FP8_BLOCK)
        return self.weight_scales(weight)


class Tokens(StrEnum):
    """What becomes of 16-bit tokens that meet an 8-bit weight. Saved headers use this order."""

    DYNAMIC = "dynamic"
    """Quantised to the weight's type, with scales taken from each token alone."""
    DYNAMIC_UE8M0 = "dynamic_ue8m0"
    """The same, with each scale rounded up to a power of two."""
    STATIC = "static"
    """Quantised, with the weight's `input_scale`."""
    UNQUANTISED = "unquantised"


_TOKENS = tuple(Tokens)


@dataclass(frozen=True, eq=False)
class ScaledWeight(QuantisedWeight):
    """value·scale, where `scaling` says what a scale covers."""

    format: ClassVar[ScaledFormat]
    current_version: ClassVar[int] = 1
    header_lengths: ClassVar[tuple[int, ...]] = (4, 5, 6)
    array_names: ClassVar[tuple[str, ...]] = ("data", "scales", "input_scale")

    data: Any = field(repr=False)
    """[n, k + padding] or [groups, n, k + padding]."""
    scales: Any = field(repr=False)
    """fp32, with `scales_shape` in place of [n, k]."""
    scaling: Scaling
    activations: Tokens
    input_scale: Any = field(default=None, repr=False)
    """fp32 [1]. Reading it would wait for the GPU, so it is `with_activations` that checks it."""
    gate_up: GateUp | None = None
    bias: Any = field(default=None, repr=False, kw_only=True)
    padding: int = field(default=0, kw_only=True)
    n: int = field(init=False)
    k: int = field(init=False)
    groups: int = field(init=False)
    _codes: tuple[int, ...] = field(init=False, repr=False)
    """The header's fields after the version, most of which stand for enums."""
    _scheme: ActivationScheme | None = field(init=False, repr=False)
    """Like those, it is worked out at once so that a compiler reads no enum: see `header`."""

    def __post_init__(self) -> None:
        self.format.require_elements(f"an {self.format} weight", self.data)
        require_weight_shape(f"an {self.format} weight", self.data)
        *experts, n, width = self.data.shape
        k = width - self.padding
        if self.padding and (k < 1 or round_up(k, K_MULTIPLE) != width):
            raise InvalidProblem(
                f"padding fills rows to a multiple of {K_MULTIPLE}, "
                f"so rows of {width} cannot end in {self.padding} of it"
            )
        vars(self).update(n=n, k=k, groups=sum(experts), scaling=parse_scaling(self.scaling))
        for objection in self.format.objections(WeightDesc(n, k, Element.BF16, None, self.scaling)):
            raise InvalidProblem(objection)
        vars(self)["activations"] = parse_choice("activations", self.activations, Tokens)
        if self.gate_up is not None:
            vars(self)["gate_up"] = checked_gate_up(self.gate_up, None, n)
        if (self.activations is Tokens.STATIC) != (self.input_scale is not None):
            raise InvalidProblem("static activations, and no others, come with an input_scale")
        if self.input_scale is not None:
            require_fp32("input_scale", self.input_scale, [1])
        expected = [*experts, *scales_shape(self.scaling, n, k, self._interleaves)]
        require_fp32(f"{self.scaling} scales of a {n}×{k} weight", self.scales, expected)
        form = (_SCALINGS.index(self.scaling), GATE_UP_CODES.index(self.gate_up))
        tokens = _TOKENS.index(self.activations)
        optional = (tokens, self.padding) if self.padding else (tokens,) if tokens else ()
        scheme = _activation_scheme(self.format.element, self.activations, self.scaling)
        vars(self).update(_codes=(*form, *optional), _scheme=scheme)

    @classmethod
    def quantise(
        cls,
        matrix: Any,
        *,
        scaling: str | None = None,
        activations: str = "dynamic",
        input_scale: Any = None,
    ) -> Self:
        """Scale a float matrix [n, k] or [experts, n, k] to the range of its type, and round it.

        `scaling` is by default `block` for FP8, and `channel` for int8.
        `activations` and `input_scale` are those of `with_activations`.
        """
        scales = scaling or cls.format.default_scaling
        weight = cls._quantise_each(matrix, lambda each: cls._rounded(each, scales))
        return weight.with_activations(activations, input_scale)

    @classmethod
    def _rounded(cls, matrix: Any, scaling: str) -> Self:
        scaling, (n, k) = parse_scaling(scaling), matrix.shape
        with workbench(matrix) as bench:
            tiles = _in_tiles(bench.take_floats("the matrix", matrix), scaling)
            magnitudes = abs(tiles).max(axis=3).max(axis=1)
            scales = bench.xp.maximum(magnitudes, _LEAST_MAGNITUDE) / FULL_SCALE[cls.format.element]
            codes = encode(tiles / scales[:, None, :, None], cls.format.element)
            codes = codes.reshape(tiles.shape[0] * tiles.shape[1], -1)[:n, :k]
            data = bench.give(codes.view(cls.format.array_types[0]))
            return cls(data, bench.give(scales), scaling, Tokens.DYNAMIC).padded()

    def with_activations(self, activations: str, input_scale: Any = None) -> Self:
        """The same arrays under another scheme.

        Args:
            activations: `dynamic`, `dynamic_ue8m0`, `static` or `unquantised`: see `Tokens`.
            input_scale: For `static`, one positive number, bare or in an array.
        """
        if input_scale is not None:
            input_scale = checked_input_scale(input_scale, self.data)
        tokens = parse_choice("activations", activations, Tokens)
        return replace(self, activations=tokens, input_scale=input_scale)

    def padded(self) -> Self:
        width = round_up(self.k, K_MULTIPLE)
        if self.k + self.padding == width:
            return self
        if getattr(self.data, "is_meta", False):  # Its values are yet to be loaded.
            data = self.data.new_empty((*self.data.shape[:-1], width))
        else:
            with workbench(self.data) as bench:
                data = bench.give(zero_padded(bench.take(self.data), self.n, width))
        return replace(self, data=data, padding=width - self.k)

    def problem_fields(self) -> dict[str, Any]:
        return {
            "n": self.n,
            "k": self.k,
            "dtype": self.format.name,
            "groups": self.groups,
            "scaling": self.scaling,
        }

    @property
    def activation_scheme(self) -> ActivationScheme | None:
        return self._scheme

    def as_gate_up(self, layout: GateUp) -> Self:
        layout = checked_gate_up(layout, self.gate_up, self.n)
        if layout is GateUp.INTERLEAVED and self.scaling is Scaling.BLOCK and not self.gate_up:
            raise InvalidProblem(
                "block scales cannot span interleaved rows: quantise gate and up apart, "
                "and join them with interleave_gate_up"
            )
        return super().as_gate_up(layout)

    def _description(self) -> dict[str, Any]:
        return super()._description() | {"activations": self.activations, "padding": self.padding}

    @property
    def _interleaves(self) -> bool:
        return self.gate_up is GateUp.INTERLEAVED

    def scale_param(self) -> ScaleParam:
        address = packed_address("a weight's scales", self.scales, 4)
        return ScaleParam(address, *self._scale_strides)

    @cached_property
    def _scale_strides(self) -> tuple[int, int, int]:
        rows, columns = self.scales.shape[-2:]
        return (
            0 if self.scaling is Scaling.TENSOR else columns,
            int(self.scaling is Scaling.BLOCK),
            rows * columns if self.groups else 0,
        )

    def dequantise(self) -> Any:
        with workbench(self.data) as bench:
            xp, scales = bench.xp, bench.take(self.scales)
            if self.scaling is Scaling.BLOCK:
                grid = _grid(self.scaling, self._interleaves)
                scales = scales.take(grid.scale_rows(xp.arange(self.n)), axis=-2)
                scales = scales.take(grid.scale_columns(xp.arange(self.k)), axis=-1)
            codes = bench.take(self.data)[..., : self.k]
            return bench.give(decode(codes, self.format.element) * scales)

    def shard(self, *, rows: Span | None = None, columns: Span | None = None) -> Self:
        """With block scales, a shard is padded with zeros out to the blocks that it touches.

        So `start % 128` zeros lead it. Shard the rows of gate and up, and the columns of down, by
        the same span: the padding then lines up, adds nothing, and needs no other care.
        """
        (top, bottom), (left, right) = checked_spans(rows, columns, self.n, self.k, self.gate_up)
        with workbench(self.data) as bench:
            codes = bench.take(self.data)[..., top:bottom, left:right]
            scales, above = bench.take(self.scales), 0
            if self.scaling is Scaling.CHANNEL:
                scales = scales[..., top:bottom, :]
            if self.scaling is Scaling.BLOCK:
                above, before = top % FP8_BLOCK, left % FP8_BLOCK
                height = min(round_up(bottom, FP8_BLOCK), self.n) - top + above
                width = min(round_up(right, FP8_BLOCK), self.k) - left + before
                codes = zero_padded(codes, height, width, above, before)
                scale_rows, scale_columns = scales_shape(
                    self.scaling, height, width, self._interleaves
                )
                scales = scales[..., top // FP8_BLOCK :, left // FP8_BLOCK :]
                scales = scales[..., :scale_rows, :scale_columns]
            # Copies, so that the whole weight can be freed.
            data, scales = bench.give(codes.copy()), bench.give(scales.copy())
        bias = sharded_bias(self.bias, slice(top, bottom), left, data.shape[-2], above)
        return replace(self, data=data, scales=scales, bias=bias, padding=0).padded()

    def interleaved_with(self, up: Self) -> Self:
        """Two scales for whole matrices become channel scales."""
        with workbench(self.data) as bench:
            codes = interleaved(bench.take(self.data), bench.take(up.data), GATE_INTERLEAVE)
            gate_scales, up_scales = bench.take(self.scales), bench.take(up.scales)
            if self.scaling is Scaling.TENSOR:
                gate_scales, up_scales = (
                    s.repeat(self.n, axis=-2) for s in (gate_scales, up_scales)
                )
            in_blocks = self.scaling is Scaling.BLOCK
            scales = interleaved(gate_scales, up_scales, 1 if in_blocks else GATE_INTERLEAVE)
            scaling = Scaling.BLOCK if in_blocks else Scaling.CHANNEL
            return replace(
                self,
                data=bench.give(codes),
                scales=bench.give(scales),
                scaling=scaling,
                input_scale=largest_input_scale(bench, (self, up)),
                gate_up=GateUp.INTERLEAVED,
                bias=interleaved_bias(self.bias, up.bias),
            )

    def header(self) -> tuple[int, ...]:
        """The last two fields, the activations and the padding, are left out while zero."""
        return (self.format_code, self.current_version, *self._codes)

    @classmethod
    def _from_header(cls, header: Sequence[int], **arrays: Any) -> Self:
        scaling, gate_up, tokens, padding, *_ = (*header[2:], 0, 0)
        return cls(
            scaling=header_choice("scaling", scaling, _SCALINGS),
            gate_up=header_choice("order of gate and up", gate_up, GATE_UP_CODES),
            activations=header_choice("activation scheme", tokens, _TOKENS),
            padding=padding,
            **arrays,
        )


@cache
def _activation_scheme(
    element: Element, tokens: Tokens, weight_scaling: Scaling
) -> ActivationScheme | None:
    """One scale for all tokens would let each change the rest, unless it is static."""
    if tokens is Tokens.UNQUANTISED:
        return None
    static = tokens is Tokens.STATIC
    by_token = weight_scaling is Scaling.TENSOR and not static
    scaling = Scaling.CHANNEL if by_token else weight_scaling
    power_of_two = tokens is Tokens.DYNAMIC_UE8M0
    return ActivationScheme(element, scaling, static, power_of_two)


def _in_tiles(matrix: Any, scaling: Scaling) -> Any:
    """Split each axis in two: which scale, and where under it."""
    n, k = matrix.shape
    rows, columns = scales_shape(scaling, n, k)
    height, width = (FP8_BLOCK, FP8_BLOCK) if scaling is Scaling.BLOCK else (n // rows, k)
    return zero_padded(matrix, rows * height, columns * width).reshape(rows, height, columns, width)

"""Making, cutting and joining the weights of the integer formats."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from gemmtune_kernels.formats.column_order import (
    in_checkpoint_order,
    require_column_order,
    sorted_by_group,
)
from gemmtune_kernels.formats.elements import decode, encode
from gemmtune_kernels.formats.format import WeightDesc
from gemmtune_kernels.formats.integer_layout import LAYOUT_VERSION, Unpacked
from gemmtune_kernels.formats.integers import GROUP_SIZES, IntegerFormat
from gemmtune_kernels.formats.matrices import Array, require_array, require_weight_shape, type_name
from gemmtune_kernels.formats.packed import (
    PackedWeight,
    cuts_a_group,
    groups_of,
    in_groups,
    take_codes,
    ungrouped,
)
from gemmtune_kernels.formats.weight import (
    GATE_UP_CODES,
    Span,
    header_choice,
    require_layout_version,
)
from gemmtune_kernels.formats.workbench import Workbench, workbench
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element, parse_element
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import GateUp
from gemmtune_kernels.values.rounding import ceil_div

_LARGEST_FP16 = 65504.0


@dataclass(frozen=True, eq=False)
class IntegerWeight(PackedWeight):
    """(code − zero)·scale, with a zero and a scale for each `group_size` weights along k.

    The last group is short where `group_size` does not divide k. Scales are kept in `a_dtype`,
    the activations' type, and are rounded to it if need be.
    """

    format: ClassVar[IntegerFormat]
    current_version: ClassVar[int] = LAYOUT_VERSION
    header_lengths: ClassVar[tuple[int, ...]] = (7, 8)
    array_names: ClassVar[tuple[str, ...]] = ("data", "column_order")

    data: Any = field(repr=False)
    """uint8 [bytes] or [groups, bytes]: codes, scales and zeros, packed together."""
    n: int
    k: int
    group_size: int
    a_dtype: Element
    gate_up: GateUp | None = None
    layout_version: int = LAYOUT_VERSION
    bias: Any = field(default=None, repr=False, kw_only=True)
    column_order: Any = field(default=None, repr=False, kw_only=True)
    groups: int = field(init=False)
    _codes: tuple[int, ...] = field(init=False, repr=False)
    """The header's fields that stand for enums."""

    def __post_init__(self) -> None:
        require_layout_version(self.layout_version, LAYOUT_VERSION)
        weight = self._checked(self.n, self.k, self.group_size, self.a_dtype)
        vars(self)["a_dtype"] = weight.a_dtype
        self._settle(weight)
        vars(self)["_codes"] = HALF_ELEMENTS.index(self.a_dtype), GATE_UP_CODES.index(self.gate_up)
        if self.column_order is not None:
            require_column_order(self.column_order, [*self.data.shape[:-1], self.k])
            vars(self)["_codes"] += (1,)

    @classmethod
    def quantise(
        cls,
        matrix: Any,
        *,
        group_size: int | None = 128,
        symmetric: bool = False,
        a_dtype: object = None,
    ) -> Self:
        """Round a float matrix [n, k] or [experts, n, k] to the nearest codes.

        Args:
            group_size: 32, 64 or 128; or k or None, for a whole row.
            a_dtype: By default fp16 for an fp16 matrix, and otherwise bf16.
        """
        return cls._quantise_each(
            matrix, lambda each: cls._rounded(each, group_size, symmetric, a_dtype)
        )

    @classmethod
    def _rounded(
        cls, matrix: Any, group_size: int | None, symmetric: bool, a_dtype: object
    ) -> Self:
        (n, k), largest = matrix.shape, cls.format.largest_code
        group_size = k if group_size is None else group_size
        element = cls._checked(n, k, group_size, a_dtype or cls._half_type_of(matrix)).a_dtype
        with workbench(matrix) as bench:
            xp = bench.xp
            values = in_groups(bench.take_floats("the matrix", matrix), group_size)
            low, high = xp.minimum(values.min(axis=-1), 0), xp.maximum(values.max(axis=-1), 0)
            width = 2 * xp.maximum(high, -low) if symmetric else high - low
            scale_bits = _scale_bits(width / largest, element)
            steps = decode(scale_bits, element)
            steps = xp.where(steps > 0, steps, xp.float32(1))
            middle = xp.full_like(steps, cls.format.symmetric_zero)
            zeros = middle if symmetric else xp.rint(-low / steps).clip(0, largest)
            codes = (xp.rint(values / steps[..., None]) + zeros[..., None]).clip(0, largest)
            parts = (ungrouped(codes.astype("uint8"), k), scale_bits, zeros.astype("uint8"))
            return cls._packed(bench, parts, group_size, element)

    @classmethod
    def from_codes(
        cls,
        codes: Any,
        scales: Any,
        zeros: Any = None,
        *,
        group_size: int | None = None,
        a_dtype: object = None,
        g_idx: Any = None,
    ) -> Self:
        """Pack a weight that is quantised already.

        Args:
            codes: Integers from 0 to 15, or to 255 in 8 bits, [n, k] or [experts, n, k].
            scales: Floats, with ⌈k / group_size⌉ in place of k.
            zeros: Such integers, shaped like `scales`. By default 8, or 128 in 8 bits.
            group_size: Needed where the last group is short, since the shapes cannot tell.
            a_dtype: By default fp16 for fp16 scales, and otherwise bf16.
            g_idx: Each column's group, [k] or [experts, k], if they are in activation order.
        """
        require_weight_shape("codes", codes)
        require_array("scales", scales)
        *rows, k = codes.shape
        if list(scales.shape[:-1]) != rows or not scales.shape[-1]:
            expected = ", ".join(map(str, rows))
            raise InvalidProblem(
                f"scales must have shape [{expected}, k / group_size], not {list(scales.shape)}"
            )
        if zeros is not None and tuple(zeros.shape) != tuple(scales.shape):
            raise InvalidProblem(
                f"zeros must have the scales' shape {list(scales.shape)}, not {list(zeros.shape)}"
            )
        group_size = _group_size_of(k, scales.shape[-1], group_size)
        element = cls._checked(
            rows[-1], k, group_size, a_dtype or cls._half_type_of(scales)
        ).a_dtype
        with workbench(codes) as bench:
            scale_bits = _scale_bits(bench.take_floats("scales", scales), element)
            if zeros is None:
                zeros = bench.xp.full(scale_bits.shape, cls.format.symmetric_zero, "uint8")
            else:
                zeros = take_codes(bench, "zeros", zeros, cls.format.largest_code)
            codes = take_codes(bench, "codes", codes, cls.format.largest_code)
            order = None
            if g_idx is not None:
                codes, order = sorted_by_group(bench, codes, g_idx, group_size)
            weight = cls._packed(bench, (codes, scale_bits, zeros), group_size, element)
            return weight if order is None else weight._replace(column_order=bench.give(order))

    @classmethod
    def stack(cls, experts: Sequence[Self]) -> Self:
        """An expert that calibration never reached is in plain order, even among others."""
        orders = [getattr(expert, "column_order", None) for expert in experts]
        if (example := next((each for each in orders if each is not None), None)) is not None:
            with workbench(example) as bench:
                plain = bench.give(bench.xp.arange(example.shape[-1], dtype="int32"))
            experts = [
                expert._replace(column_order=plain)
                if order is None and isinstance(expert, cls) and (expert.k,) == tuple(plain.shape)
                else expert
                for expert, order in zip(experts, orders, strict=True)
            ]
        return super().stack(experts)

    def problem_fields(self) -> dict[str, Any]:
        fields = {"n": self.n, "k": self.k, "dtype": self.format.name, "groups": self.groups}
        tokens = {} if self.activation_scheme else {"a_dtype": self.a_dtype}
        return fields | {"group_size": self.group_size} | tokens

    def dequantise(self) -> Any:
        with workbench(self.data) as bench:
            codes, scale_bits, zeros = self._unpacked(bench)
            steps = in_groups(codes, self.group_size).astype("float32") - zeros[..., None]
            values = ungrouped(steps * decode(scale_bits, self.a_dtype)[..., None], self.k)
            if self.column_order is not None:
                values = in_checkpoint_order(values, bench.take(self.column_order))
            return bench.give(values)

    def interleaved_with(self, up: Self) -> Self:
        if self.column_order is not None:
            with workbench(self.data) as bench:
                if (bench.take(self.column_order) != bench.take(up.column_order)).any():
                    raise InvalidProblem("gate and up must have their columns in the same order")
        return super().interleaved_with(up)

    def with_rows(self, rows: Any) -> Self:
        """The weight whose row i is this one's `rows[..., i]`, for each expert. It has no bias."""
        with workbench(self.data) as bench:
            layout, stack = self.format.byte_layout(self.group_size), bench.take(self.data)
            matrices = [  # One at a time, since unpacking takes several times the memory.
                layout.pack(*(part[order] for part in layout.unpack(data, self.n, self.k)))
                for data, order in zip(
                    stack.reshape(-1, stack.shape[-1]),
                    bench.take(rows).reshape(-1, self.n),
                    strict=True,
                )
            ]
            data = bench.give(bench.xp.stack(matrices).reshape(stack.shape))
        return self._replace(data=data, bias=None)

    def header(self) -> tuple[int, ...]:
        """A last field is added for activation order."""
        sizes = (self.n, self.k, self.group_size)
        return (self.format_code, self.layout_version, *sizes, *self._codes)

    @classmethod
    def _from_header(cls, header: Sequence[int], **arrays: Any) -> Self:
        n, k, group_size, half, gate_up, *is_reordered = header[2:]
        a_dtype = header_choice("type of activations", half, HALF_ELEMENTS)
        layout = header_choice("order of gate and up", gate_up, GATE_UP_CODES[:2])
        if bool(is_reordered) != (arrays["column_order"] is not None):
            raise InvalidProblem("a weight has a column_order if, and only if, its header says so")
        return cls(n=n, k=k, group_size=group_size, a_dtype=a_dtype, gate_up=layout, **arrays)

    def _description(self) -> dict[str, Any]:
        return super()._description() | {"activation_order": self.column_order is not None}

    @classmethod
    def _checked(cls, n: int, k: int, group_size: int, a_dtype: object) -> WeightDesc:
        weight = WeightDesc(n, k, parse_element(a_dtype), group_size)
        halves = [each for each in HALF_ELEMENTS if each in cls.format.activations]
        if weight.a_dtype not in halves:
            kinds = " or ".join(halves)
            raise InvalidProblem(f"{cls.format} takes {kinds} activations, not {weight.a_dtype}")
        for objection in cls.format.objections(weight):
            raise InvalidProblem(objection)
        return weight

    @classmethod
    def _half_type_of(cls, array: Any) -> Element:
        is_fp16 = type_name(array) == "float16"
        return cls.format.scale_element(Element.FP16 if is_fp16 else Element.BF16)

    @classmethod
    def _packed(
        cls, bench: Workbench, parts: Sequence[Array], group_size: int, element: Element
    ) -> Self:
        n, k = parts[0].shape[-2:]
        data = bench.give(cls.format.byte_layout(group_size).pack(*parts))
        return cls(data, n, k, group_size, element)

    def _unpacked(self, bench: Workbench) -> Unpacked:
        return self.format.byte_layout(self.group_size).unpack(
            bench.take(self.data), self.n, self.k
        )

    def _repacked(self, bench: Workbench, parts: Sequence[Array]) -> Self:
        weight = self._packed(bench, parts, self.group_size, self.a_dtype)
        return weight._replace(column_order=self.column_order)

    def _columns(self, bench: Workbench, parts: Sequence[Array], span: Span) -> Self:
        """A group that is cut becomes two or four with the same parameters, which is exact."""
        if span == (0, self.k):
            return self._repacked(bench, parts)
        if self.column_order is not None:
            raise InvalidProblem(
                "columns in activation order cannot be sharded: groups span them all"
            )
        codes, *parameters = parts
        size = span[1] - span[0]
        if self.group_size != self.k:
            size = group_size_for_shard(self.group_size, span, self.k)
            finer = (each.repeat(self.group_size // size, axis=-1) for each in parameters)
            parameters = [each[..., groups_of(span, size)] for each in finer]
        return self._packed(bench, (codes[..., slice(*span)], *parameters), size, self.a_dtype)


def group_size_for_shard(group_size: int, columns: Span, k: int) -> int:
    """The largest, up to the weight's own, that these columns do not cut through."""
    for size in reversed(GROUP_SIZES):
        if size <= group_size and not cuts_a_group(columns, size, k):
            return size
    raise InvalidProblem(
        f"columns {columns[0]}:{columns[1]} cut through groups of {group_size}, "
        f"and not at a multiple of {GROUP_SIZES[0]}"
    )


def _group_size_of(k: int, group_count: int, given: int | None) -> int:
    if given is None and (group_count > 1 and k / group_count not in GROUP_SIZES):
        raise InvalidProblem(
            f"{group_count} groups of scales do not divide k = {k} into groups of 32, 64 or 128: "
            "pass group_size if the last group is short"
        )
    if given is not None and (given < 1 or ceil_div(k, given) != group_count):
        raise InvalidProblem(f"groups of {given} do not give k = {k} its {group_count} scales")
    return given or k // group_count


def _scale_bits(scales: Any, element: Element) -> Any:
    if element is Element.FP16 and abs(scales).max() > _LARGEST_FP16:
        raise InvalidProblem("the scales are too large for fp16: use bf16 activations")
    return encode(scales, element)

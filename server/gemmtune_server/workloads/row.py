"""One row of a shape list: which column is which, and what its cells mean."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from decimal import Decimal
from functools import lru_cache
from typing import Any

from gemmtune_kernels.checkpoints.grouping import WHOLE_ROW
from gemmtune_kernels.formats import all_formats, parse_format
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.errors import InvalidProblem

SHAPE = re.compile(
    r"\s*(?P<m>-?\d+)\s*[xX×]\s*(?P<n>-?\d+)\s*[xX×]\s*(?P<k>-?\d+)(?P<details>\s[\w\s=]*)?"
)

_OTHER_NAMES = {
    "m": ("tokens", "num_tokens"),
    "n": ("out_features",),
    "k": ("in_features",),
    "batch": ("b", "batch_count", "batch_size"),
    "dtype": ("data_type", "precision", "in_dtype", "input_dtype"),
    "a_dtype": ("dtype_a", "a_type"),
    "weight_dtype": ("w_dtype", "b_dtype", "q_dtype_w", "dtype_w", "dtype_b", "b_type"),
    "out_dtype": ("output_dtype", "c_dtype", "dtype_out"),
    "layer": ("name", "layer_name", "label"),
    "transpose_a": ("trans_a", "a_t"),
    "transpose_b": ("trans_b", "b_t"),
    "scale_ab": (),
    "type": (),
}
_COLUMNS = {
    name.replace("_", ""): column
    for column in (*(field.name for field in fields(Problem)), *_OTHER_NAMES)
    for name in (column, *_OTHER_NAMES.get(column, ()))
}
_BLANK = ("", "null", "nan", "n/a", "na", "-")
_TRUE = ("true", "t", "yes", "y", "1", "1.0", "x")
_FALSE = ("false", "f", "no", "n", "0", "0.0", "none")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(?:[,_'\u2019\s]\d{3})+(?:\.0+)?")
_AMBIGUOUS_DOT = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+")
_NUMBER = re.compile(r"[-+]?\d{1,20}(?:[.,]\d{0,20})?(?:[eE][-+]?\d{1,2})?")
_USUAL_DTYPE = re.compile(r"(?:float|int|fp|bf|tf|^[fiuw])\d|^(?:half|float|double)$", re.I)
_ABOUT_TYPES = re.compile("type|quant|precision|format", re.IGNORECASE)


@lru_cache(maxsize=1024)
def column_named(heading: str) -> str | None:
    """The column that a heading such as `M (tokens)` or `Out_DType` means, if any."""
    return _COLUMNS.get(re.sub(r"\(.*\)|[\W_]", "", heading[:80].lower()))


def names_sizes(headings: Iterable[str]) -> bool:
    return {"n", "k"} <= set(map(column_named, headings))


def parse_shape(text: str, default_dtype: str) -> Problem:
    """Read a problem as it is printed: `16x4096x4096`, or `16x4096x4096 fp8 scaling=tensor`."""
    return parse_row(shape_cells(text), default_dtype)


def shape_cells(text: str) -> dict[str, str]:
    if not (match := SHAPE.fullmatch(text)):
        raise InvalidProblem(f"{text[:40]!r} is not MxNxK, such as 16x4096x4096")
    cells = {size: match[size] for size in "mnk"}
    for word in (match["details"] or "").split():
        name, equals, value = word.rpartition("=")
        if not (column := column_named(name) if equals else "dtype"):
            raise InvalidProblem(f"a problem has no field {name[:40]!r}")
        cells[column] = value
    return cells


def filled_cells(row: Mapping[str, object]) -> dict[str, str]:
    """The row as text, without its blank cells."""
    cells = {column: str(value).strip() for column, value in row.items() if value is not None}
    cells = {column: text for column, text in cells.items() if text.lower() not in _BLANK}
    # A column called "type" holds kinds of layer as often as it holds dtypes.
    if _looks_like_a_dtype(kind := cells.pop("type", "")):
        cells.setdefault("dtype", kind)
    return cells


def with_shared(
    row: Mapping[str, object], shared: Mapping[str, object], default_dtype: str
) -> dict[str, object]:
    """The row, and those cells of its whole list that it lacks and that its format can have."""
    cells = filled_cells({**shared, **row})
    weights = parse_format(cells.get("weight_dtype") or cells.get("dtype", default_dtype))
    applies = {"group_size": weights.default_group_size, "scaling": weights.default_scaling}
    return {column: cell for column, cell in shared.items() if applies.get(column, True)} | {**row}


def hides_dtype(heading: str, cell: object) -> bool:
    """Whether a column that means nothing to us seems to say what type an operand has."""
    return bool(_ABOUT_TYPES.search(heading) and _looks_like_a_dtype(str(cell).strip()))


def names_dtype(cells: Mapping[str, str]) -> bool:
    return "dtype" in cells or "weight_dtype" in cells


def names_scaling(cells: Mapping[str, str]) -> bool:
    return "scaling" in cells or _flag("scaleAB", cells.get("scale_ab", "no"))


def parse_row(
    cells: Mapping[str, str], default_dtype: str, default_group_size: int | None = None
) -> Problem:
    if missing := [size for size in "mnk" if size not in cells]:
        raise InvalidProblem(f"no value for {' or '.join(missing)}")
    values: dict[str, Any] = {
        name: _PARSERS[name](name, text) for name, text in cells.items() if name in _PARSERS
    }
    if "weight_dtype" in cells:
        weight_dtype = parse_format(cells["weight_dtype"]).name
        if "dtype" in cells and parse_format(cells["dtype"]).name != weight_dtype:
            values.setdefault("a_dtype", cells["dtype"])
        values["dtype"] = weight_dtype
    weights = parse_format(values.get("dtype", default_dtype))
    values["dtype"] = weights.name
    if weights.default_group_size:
        whole_rows = default_group_size == WHOLE_ROW
        values.setdefault("group_size", values["k"] if whole_rows else default_group_size)

    if _flag("scaleAB", cells.get("scale_ab", "no")):
        values.setdefault("scaling", "tensor")
    for operand in "ab":
        if text := cells.get(f"transpose_{operand}"):
            values[f"{operand}_order"] = "col" if _flag(f"trans{operand}", text) else "row"
    return Problem(**values)


def _looks_like_a_dtype(text: str) -> bool:
    """Also one that gemmtune lacks, so that its row is reported and not read as another type."""
    return bool(_USUAL_DTYPE.search(text)) or text.lower() in map(str, all_formats())


def _text(_name: str, text: str) -> str:
    return text


def _flag(name: str, text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise InvalidProblem(f"{name} must be true or false, not {text[:40]!r}")
    return text.lower() in _TRUE


def _bias(name: str, text: str) -> bool:
    """Some lists give the length of the bias, or its shape."""
    if not any(map(str.isdigit, text)):
        return _flag(name, text)
    if (length := _whole_number(name, text.strip("[](), "))) < 0:
        raise InvalidProblem(f"{name} must be true, false or a length, not {text[:40]!r}")
    return length > 0


def _whole_number(name: str, text: str) -> int:
    """Also `4,096`, `4096.0` and `4.096E+03`, as spreadsheets write them."""
    digits = text.strip("'\"= ")
    if _AMBIGUOUS_DOT.fullmatch(digits):
        raise InvalidProblem(
            f"{name} = {text!r} may be thousands or a fraction: write it without the dot"
        )
    if _GROUPED_DIGITS.fullmatch(digits):
        digits = re.sub(r"[^\d.]", "", digits)
    if _NUMBER.fullmatch(digits) and (number := Decimal(digits.replace(",", "."))) == int(number):
        return int(number)
    raise InvalidProblem(f"{name} must be a whole number, not {text[:40]!r}")


_PARSERS_BY_TYPE: dict[object, Callable[[str, str], object]] = {
    int: _whole_number,
    int | None: _whole_number,
    bool: _flag,
}
_PARSERS = {field.name: _PARSERS_BY_TYPE.get(field.type, _text) for field in fields(Problem)}
_PARSERS["bias"] = _bias

"""Shape lists in CSV, TSV, JSON or JSON Lines."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_server.workloads.row import (
    SHAPE,
    column_named,
    filled_cells,
    hides_dtype,
    names_dtype,
    names_scaling,
    parse_row,
    shape_cells,
)
from gemmtune_server.workloads.workload import Options, Workload, WorkloadError, require_few_rows

_DELIMITERS = ",;\t| "
_MAX_TITLE_LINES = 100
_JSON_START = re.compile(r"\s*(?:\{|\[\s*(?:[\[\]{\"\d]|$))")
_END = "\x04"
_SUMMARY = re.compile(r"(?:grand |sub)?total:?|sum|average|mean", re.IGNORECASE)
_RULE = re.compile(r"[-=:+\s]*")


def is_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


def is_json_lines(text: str) -> bool:
    """Whether two of the first lines are unindented documents, as none of one document's are."""
    lines = itertools.islice(io.StringIO(text), _MAX_TITLE_LINES)
    documents = [line for line in lines if re.fullmatch(r"\{.*\}\s*|\[\s*\d.*\]\s*", line)]
    return len(documents) > 1


def is_shape_lines(text: str) -> bool:
    """Whether the first line that says anything is `MxNxK`."""
    return bool(SHAPE.fullmatch(next(_content_lines(text), (0, ""))[1]))


def read_shape_lines(text: str, name: str, options: Options, workload: Workload) -> None:
    rows = _Rows(name, options, workload)
    for number, line in _content_lines(text):
        with workload.attempt(f"{name}:{number}"):
            rows.add_item(line)


def read_json_lines(text: str, name: str, options: Options, workload: Workload) -> None:
    rows = _Rows(name, options, workload)
    for number, line in _content_lines(text):
        with workload.attempt(f"{name}:{number}"):
            try:
                item = json.loads(line.rstrip(","))
            except (ValueError, RecursionError):
                raise InvalidProblem("not valid JSON") from None
            rows.add_item(item)


def read_json(document: Any, name: str, options: Options, workload: Workload) -> None:
    """A list of shapes, one shape, or an object that holds either under any names.

    A field beside them, such as a dtype, holds for each that lacks it.
    """
    items, shared = document, {}
    if _is_shape(document):
        items = [document]
    elif isinstance(document, dict):
        items = list(_items_in(document))
        shared = {key: value for key, value in document.items() if _is_shared(key, value)}
    if not items:
        raise WorkloadError("this JSON holds neither a model's config nor shapes with m, n and k")
    require_few_rows(len(items))
    rows = _Rows(name, options, workload)
    defaults = rows.columns(shared.items())
    for number, item in enumerate(items, start=1):
        with workload.attempt(f"{name}, item {number}"):
            rows.add_item(item, **defaults)


def read_table(text: str, name: str, options: Options, workload: Workload) -> None:
    delimiter = _find_delimiter(text)
    rows = _Rows(name, options, workload)
    header: list[str] = []
    has_rows = False
    for number, cells in _split(text, delimiter):
        if _is_header(cells):
            _check_header([column_named(cell) for cell in cells], number, options)
            header = cells  # Lists get joined, headers and all.
        elif header and not _RULE.fullmatch("".join(cells)) and not cells[0].startswith("#"):
            has_rows = True
            with workload.attempt(f"{name}:{number}"):
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise InvalidProblem(f"{len(cells)} values under {len(header)} headings")
                if delimiter == " " and _may_have_slipped(header, cells):
                    raise InvalidProblem(
                        "fewer values than headings, so spaces do not tell which is which: "
                        "separate the columns with commas"
                    )
                if _SUMMARY.fullmatch(cells[0].strip()):
                    raise InvalidProblem("a row that sums up the others is no shape")
                rows.add(rows.columns(zip(header, cells, strict=False)))
    if not has_rows:
        workload.skip(name, "a header, but no rows")


@dataclass(frozen=True)
class _Rows:
    """Adds one file's rows to the workload."""

    name: str
    options: Options
    workload: Workload
    headings: list[str] = field(default_factory=lambda: list("mnk"))
    """Of the items that are lists, until one of those is a header."""

    def columns(self, cells: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """The cells by column, given each with its heading."""
        row = {}
        for heading, cell in cells:
            if column := column_named(heading):
                row[column] = cell
            elif hides_dtype(heading, cell):
                self.workload.note(
                    self.name,
                    f"the column {heading.strip()[:40]!r} is not read; if it gives an operand's "
                    "type, name it dtype, weight_dtype or out_dtype",
                )
        return row

    def add_item(self, item: object, **defaults: Any) -> None:
        if isinstance(item, dict):
            self.add(defaults | self.columns(item.items()))
        elif _is_headings(item):
            self.headings[:] = item
        elif isinstance(item, list) and len(item) == len(self.headings):
            self.add(defaults | self.columns(zip(self.headings, item, strict=True)))
        elif isinstance(item, str):
            self.add(defaults | shape_cells(item))
        else:
            listed = ", ".join(self.headings)[:80]
            raise InvalidProblem(f"neither an object with m, n and k, [{listed}] nor MxNxK")

    def add(self, row: dict[str, Any]) -> None:
        cells = filled_cells(row)
        weights_only = "m" not in row and self.options.m
        variants = [cells | {"m": str(m)} for m in self.options.m] if weights_only else [cells]
        for variant in variants:
            problem = parse_row(variant, self.options.dtype or "bf16", self.options.group_size)
            self.workload.add(problem, cells.get("layer", ""))
        if problem.scaling and not names_scaling(cells):
            self.workload.note(
                self.name,
                f"{problem.dtype} rows without a scaling are taken to have {problem.scaling} "
                "scales; a column named scaling can say tensor, channel or block",
            )
        if not self.options.dtype and not names_dtype(cells):
            self.workload.note(self.name, "rows without a dtype are taken as bf16; see --dtype")
        if self.options.m and not weights_only:
            self.workload.note(self.name, "rows keep their own m, whatever --m says")


def _has_sizes(columns: Sequence[str | None]) -> bool:
    return "n" in columns and "k" in columns


def _is_header(cells: list[str]) -> bool:
    """It may begin with `#`, but a comment that only speaks of n and k is none."""
    columns = [column_named(cell) for cell in cells]
    if not _has_sizes(columns):
        return False
    return "m" in columns or bool(columns[0]) or not cells[0].startswith("# ")


def _may_have_slipped(header: list[str], cells: list[str]) -> bool:
    """A blank cell, or a heading of two words, moves a size under the heading before it."""
    columns = [column_named(heading) for heading in header]
    leading = zip(columns[: max(columns.index("n"), columns.index("k"))], cells, strict=False)
    is_short = sum(map(bool, cells)) < sum(map(bool, header))
    return is_short and any(cell.isdecimal() and name in (None, "layer") for name, cell in leading)


def _is_shape(item: object) -> bool:
    return isinstance(item, dict) and _has_sizes([column_named(key) for key in item])


def _is_headings(item: object) -> TypeGuard[list[str]]:
    return isinstance(item, list) and set(map(type, item)) == {str} and _is_header(item)


def _is_triple(item: object) -> bool:
    return isinstance(item, list) and [type(each) for each in item] == [int] * 3


def _is_shared(key: str, value: object) -> bool:
    """A list's own name is no layer's, and its batch size is more likely m than a strided batch."""
    return not isinstance(value, list | dict) and column_named(key) not in ("layer", "batch")


def _items_in(document: dict[str, Any]) -> Iterator[Any]:
    # Beside other things, three numbers may as well be batch sizes, or the ids of tokens.
    only_triples = all(_is_triple(value) or column_named(key) for key, value in document.items())
    yield from filter(_is_headings, document.values())  # It may come after its rows.
    for key, value in document.items():
        if _is_shape(value):
            yield {"layer": key} | value
        elif only_triples and _is_triple(value) and column_named(key) != "m":
            yield {"layer": key} | dict(zip("mnk", value, strict=True))
        elif isinstance(value, str) and SHAPE.fullmatch(value):
            yield value
        elif isinstance(value, list) and not _is_headings(value):
            yield from value


def _content_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line that is neither blank nor a comment, with its number."""
    lines = enumerate(map(str.strip, io.StringIO(text)), start=1)
    return ((number, line) for number, line in lines if line and not line.startswith("#"))


def _check_header(header: list[str | None], line: int, options: Options) -> None:
    if "m" not in header and not options.m:
        raise WorkloadError(f"the header on line {line} has no column m: add one, or give --m")
    for column in filter(None, header):
        if header.count(column) > 1 and column != "layer":
            raise WorkloadError(f"the header on line {line} has two columns for {column}")


def _find_delimiter(text: str) -> str:
    """The first one that cuts a header out of the file's top; a title may hold any of them."""
    top = list(itertools.islice(io.StringIO(text), _MAX_TITLE_LINES))
    for delimiter, line in itertools.product(_DELIMITERS, top):
        if _is_header(line.split(delimiter)):
            return delimiter
    raise WorkloadError(
        "no header with the columns m, n and k, and neither a model config nor a TunableOp file"
    )


def _split(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record, with the number of the line that it starts on."""
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
    first_line = 1
    try:
        for cells in reader:
            if cells and cells[-1].endswith(_END):
                if cells == [_END]:
                    return
                raise csv.Error("a quotation mark is never closed")
            yield first_line, cells
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise WorkloadError(f"line {first_line}: {error}") from None


def _lines(text: str) -> Iterator[str]:
    """Ends with a marker, since the csv module lets an open quote swallow the rest in silence."""
    yield from io.StringIO(text + "\n")
    yield _END

"""Shape lists in CSV, TSV, JSON or JSON Lines."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_server.workloads.json_items import items_and_shared_fields, under_headers
from gemmtune_server.workloads.row import (
    SHAPE,
    column_named,
    filled_cells,
    hides_dtype,
    names_dtype,
    names_scaling,
    names_sizes,
    parse_row,
    shape_cells,
    with_shared,
)
from gemmtune_server.workloads.workload import Options, Workload, WorkloadError, require_few_rows

_DELIMITERS = ",;\t| "
_MAX_TITLE_LINES = 100
_JSON_START = re.compile(r"\s*(?:\{|\[\s*(?:[\[\]{\"\d]|$))")
_END = "\x04"
_SUMMARY = re.compile(r"(?:grand |sub)?total:?|sum|average|mean", re.IGNORECASE)
_UNIT = re.compile(r"\(.*\)")
_RULE = re.compile(r"[-=:+\s]*")


def is_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


def is_json_lines(text: str) -> bool:
    """Whether two of the first lines are unindented documents, as none of one document's are."""
    lines = itertools.islice(io.StringIO(text), _MAX_TITLE_LINES)
    documents = [line for line in lines if re.fullmatch(r"\{.*\}\s*|\[\s*[\d\"].*\]\s*", line)]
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
    def parsed() -> Iterator[tuple[int, Any]]:
        for number, line in _content_lines(text):
            try:
                yield number, json.loads(line.rstrip(","))
            except (ValueError, RecursionError):
                workload.skip(f"{name}:{number}", "not valid JSON")

    rows = _Rows(name, options, workload)
    for number, item in under_headers(parsed()):
        with workload.attempt(f"{name}:{number}"):
            rows.add_item(item)


def read_json(document: Any, name: str, options: Options, workload: Workload) -> None:
    """A list of shapes, one shape, or an object that holds either under any names.

    A field beside them, such as a dtype, holds for each that lacks it.
    """
    items, shared = items_and_shared_fields(document)
    if not items:
        raise WorkloadError("this JSON holds neither a model's config nor shapes with m, n and k")
    require_few_rows(len(items))
    rows = _Rows(name, options, workload)
    defaults = rows.columns(shared.items())
    for number, item in enumerate(items, start=1):
        with workload.attempt(f"{name}, item {number}"):
            rows.add_item(item, **defaults)


def read_table(text: str, name: str, options: Options, workload: Workload) -> None:
    delimiter, is_header = _find_header(text)
    rows = _Rows(name, options, workload)
    header: list[str] = []
    has_rows = False
    for number, cells in _split(text, delimiter):
        if is_header(cells):  # Lists get joined, headers and all.
            header = [cell for cell in cells if delimiter != " " or not _UNIT.fullmatch(cell)]
            _check_header([column_named(cell) for cell in header], number, options)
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

    def add_item(self, item: object, **shared: Any) -> None:
        if isinstance(item, dict):
            row = self.columns(item.items())
        elif isinstance(item, list) and len(item) == 3:
            row = dict(zip("mnk", item, strict=True))
        elif isinstance(item, str):
            row = shape_cells(item)
        else:
            raise InvalidProblem("neither an object with m, n and k, [m, n, k] nor MxNxK")
        self.add(with_shared(row, shared, self.options.dtype or "bf16") if shared else row)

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


def _is_sure_header(cells: Sequence[str]) -> bool:
    """It may begin with `#`, but a comment that only speaks of n and k is none."""
    return names_sizes(cells) and (
        not cells[0].startswith("# ")
        or bool(column_named(cells[0]))
        or "m" in map(column_named, cells)
    )


def _may_have_slipped(header: list[str], cells: list[str]) -> bool:
    """A blank cell, or a heading of two words, moves a size under the heading before it."""
    if sum(map(bool, cells)) >= sum(map(bool, header)):
        return False
    columns = [column_named(heading) for heading in header]
    last_size = max(columns.index("n"), columns.index("k"))
    if columns[last_size + 1 : last_size + 2] == ["dtype"]:  # It would not pass for a size.
        return False
    leading = zip(columns[:last_size], cells, strict=False)
    return any(cell.isdecimal() and name in (None, "layer") for name, cell in leading)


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


def _find_header(text: str) -> tuple[str, Callable[[Sequence[str]], bool]]:
    """The first delimiter that cuts a header out of the file's top, and the test that it passed.

    A title may hold any delimiter. What looks like a comment is the header only if nothing else is.
    """
    top = list(itertools.islice(io.StringIO(text), _MAX_TITLE_LINES))
    tests: list[Callable[[Sequence[str]], bool]] = [_is_sure_header, names_sizes]
    for is_header, delimiter, line in itertools.product(tests, _DELIMITERS, top):
        if is_header(line.split(delimiter)):
            return delimiter, is_header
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

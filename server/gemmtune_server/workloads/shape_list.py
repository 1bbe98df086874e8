"""Shape lists in CSV, TSV, JSON or JSON Lines."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gemmtune_kernels.dtypes import DType
from gemmtune_kernels.errors import InvalidProblem
from gemmtune_server.workloads.row import (
    column_named,
    filled_cells,
    names_dtype,
    parse_row,
    shape_cells,
)
from gemmtune_server.workloads.workload import Options, Workload, WorkloadError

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


def read_json_lines(text: str, name: str, options: Options, workload: Workload) -> None:
    rows = _Rows(name, options, workload)
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip() and not line.lstrip().startswith("#"):
            with workload.attempt(f"{name}:{number}"):
                try:
                    item = json.loads(line.strip().rstrip(","))
                except (ValueError, RecursionError):
                    raise InvalidProblem("not valid JSON") from None
                rows.add_item(item)


def read_json(document: Any, name: str, options: Options, workload: Workload) -> None:
    """A list of shapes, one shape, or an object that holds lists of them under any names."""
    items = document
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        one_shape = _has_sizes([column_named(key) for key in document])
        items = [document] if one_shape else [item for found in lists for item in found]
    if not items:
        raise WorkloadError("this JSON holds neither a model's config nor shapes with m, n and k")
    rows = _Rows(name, options, workload)
    for number, item in enumerate(items, start=1):
        with workload.attempt(f"{name}, item {number}"):
            rows.add_item(item)


def read_table(text: str, name: str, options: Options, workload: Workload) -> None:
    delimiter = _find_delimiter(text)
    rows = _Rows(name, options, workload)
    header: list[str | None] = []
    has_rows = False
    for number, cells in _split(text, delimiter):
        if _has_sizes(columns := [column_named(cell) for cell in cells]):
            header = _checked(columns, number, options)  # Lists get joined, headers and all.
        elif header and not _RULE.fullmatch("".join(cells)) and not cells[0].startswith("#"):
            has_rows = True
            with workload.attempt(f"{name}:{number}"):
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise InvalidProblem(f"{len(cells)} values under {len(header)} headings")
                if _SUMMARY.fullmatch(cells[0].strip()):
                    raise InvalidProblem("a row that sums up the others is no shape")
                rows.add({key: cell for key, cell in zip(header, cells, strict=False) if key})
    if not has_rows:
        workload.skip(name, "a header, but no rows")


@dataclass(frozen=True)
class _Rows:
    """Adds one file's rows to the workload."""

    name: str
    options: Options
    workload: Workload

    def add_item(self, item: object) -> None:
        if isinstance(item, dict):
            self.add({column: item[key] for key in item if (column := column_named(key))})
        elif isinstance(item, list) and len(item) == 3:
            self.add(dict(zip("mnk", item, strict=True)))
        elif isinstance(item, str):
            self.add(shape_cells(item))
        else:
            raise InvalidProblem("neither an object with m, n and k, [m, n, k] nor MxNxK")

    def add(self, row: dict[str, Any]) -> None:
        cells = filled_cells(row)
        weights_only = "m" not in row and self.options.m
        variants = [cells | {"m": str(m)} for m in self.options.m] if weights_only else [cells]
        for variant in variants:
            problem = parse_row(variant, self.options.dtype or DType.BF16)
            self.workload.add(problem, cells.get("layer", ""))
        if not self.options.dtype and not names_dtype(cells):
            self.workload.note(self.name, "rows without a dtype are taken as bf16; see --dtype")
        if self.options.m and not weights_only:
            self.workload.note(self.name, "rows keep their own m, whatever --m says")


def _has_sizes(columns: Sequence[str | None]) -> bool:
    return "n" in columns and "k" in columns


def _checked(header: list[str | None], line: int, options: Options) -> list[str | None]:
    if "m" not in header and not options.m:
        raise WorkloadError(f"the header on line {line} has no column m: add one, or give --m")
    for column in filter(None, header):
        if header.count(column) > 1 and column != "layer":
            raise WorkloadError(f"the header on line {line} has two columns for {column}")
    return header


def _find_delimiter(text: str) -> str:
    """The first one that cuts a header out of the file's top; a title may hold any of them."""
    top = list(itertools.islice(io.StringIO(text), _MAX_TITLE_LINES))
    for delimiter, line in itertools.product(_DELIMITERS, top):
        if _has_sizes([column_named(cell) for cell in line.split(delimiter)]):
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

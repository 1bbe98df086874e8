"""Which of a JSON document's values are its shapes."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from gemmtune_server.workloads.row import SHAPE, column_named, names_sizes

_COUNTS = re.compile("^m$|batch|token", re.IGNORECASE)
_SHARED_COLUMNS = ("dtype", "weight_dtype", "a_dtype", "out_dtype", "group_size", "scaling", "bias")


def items_and_shared_fields(document: Any) -> tuple[list[Any], dict[str, Any]]:
    if _is_shape(document):
        return [document], {}
    if not isinstance(document, dict):
        return _items_of(document), {}
    shared = {key: value for key, value in document.items() if _is_shared(key, value)}
    return list(_items_in(document)), shared


def under_headers(numbered: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """The lists that follow a list of headings become objects."""
    headings: list[str] = []
    for number, item in numbered:
        if _is_headings(item):
            headings = item
        elif headings and isinstance(item, list):
            yield number, dict(zip(headings, item, strict=False))
        else:
            yield number, item


def _is_shape(item: object) -> bool:
    return isinstance(item, dict) and names_sizes(item)


def _is_headings(item: object) -> bool:
    return isinstance(item, list) and set(map(type, item)) == {str} and names_sizes(item)


def _is_triple(item: object) -> bool:
    return isinstance(item, list) and [type(each) for each in item] == [int] * 3


def _is_shared(key: str, value: object) -> bool:
    """Fields that are no column are kept too, to be noted if they seem to give a type."""
    return isinstance(value, str | int) and column_named(key) in (*_SHARED_COLUMNS, None)


def _items_in(document: dict[str, Any]) -> Iterator[Any]:
    if _is_headings(document.get("columns")) and isinstance(document.get("data"), list):
        yield from _items_of([document["columns"], *document["data"]])  # As pandas splits a table.
        return
    # Beside other things, three numbers may as well be batch sizes, or the ids of tokens.
    only_triples = all(
        _is_triple(value) for value in document.values() if isinstance(value, list | dict)
    )
    for key, value in document.items():
        if _is_shape(value):
            yield {"layer": key} | value
        elif only_triples and _is_triple(value) and not _COUNTS.search(key):
            yield {"layer": key} | dict(zip("mnk", value, strict=True))
        elif isinstance(value, str) and SHAPE.fullmatch(value):
            yield value
        elif isinstance(value, list):
            yield from _items_of(value)


def _items_of(listed: list[Any]) -> list[Any]:
    return [item for _, item in under_headers(enumerate(listed))]

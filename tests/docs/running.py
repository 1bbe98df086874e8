"""Runs a Python example as it stands, given only the names that its page takes for granted."""

import pytest

import gemmtune
from tests.docs.pages import examples


def runs(place):
    """Gives a test each Python example of that section, as `example`."""
    found = [example for example in examples("python") if example.place == place]
    return pytest.mark.parametrize("example", found, ids=str)


def run(example, address="127.0.0.1:0", **names):
    """The names that it leaves."""
    names["gemmtune"] = gemmtune
    exec(compile(example.code.replace("localhost:50051", address), example.place, "exec"), names)
    return names

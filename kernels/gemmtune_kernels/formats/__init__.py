"""Weight formats, one module each, and their registry. All can be imported without CUDA."""

import re
from collections.abc import Mapping
from functools import cache
from importlib import metadata

from gemmtune_kernels.formats.dense import BF16, FP16, FP32, TF32
from gemmtune_kernels.formats.format import Format
from gemmtune_kernels.formats.fp8 import FP8
from gemmtune_kernels.formats.int8 import INT8
from gemmtune_kernels.formats.mxfp4 import MXFP4
from gemmtune_kernels.formats.nvfp4 import NVFP4
from gemmtune_kernels.formats.w4a8 import W4A8
from gemmtune_kernels.formats.w4a16 import W4A16
from gemmtune_kernels.formats.w8a16 import W8A16
from gemmtune_kernels.runtime.entry_points import Plugins, load_plugins
from gemmtune_kernels.values.dtypes import Element, plain_spelling
from gemmtune_kernels.values.errors import InvalidProblem

_BUILT_IN = (BF16, FP16, FP32, TF32, FP8, W4A16, NVFP4, MXFP4, W4A8, INT8, W8A16)
_REQUIRED_MEMBERS = ("name", "element", "activations", "layout")


def all_formats() -> tuple[Format, ...]:
    """Our own, and then those that other packages add."""
    return (*_BUILT_IN, *plugins().loaded.values())


@cache
def plugins() -> Plugins[Format]:
    """Those of the entry point `gemmtune.formats`."""
    return load_plugins("format", _load)


def parse_format(value: object) -> Format:
    """Read `bf16`, `Half`, `torch.bfloat16`, a NumPy or PyTorch dtype, and the like."""
    # Our own are found without importing any other package.
    if found := _find(value, _BUILT_IN) or _find(value, all_formats()):
        return found
    if failure := plugins().failures.get(str(value)):
        raise InvalidProblem(failure)
    known = ", ".join(map(str, all_formats()))
    raise InvalidProblem(f"unknown dtype {str(value)[:40]!r}: use one of {known}")


def usual_format(element: Element, allow_tf32: bool = False) -> Format:
    """The format that a matrix of these elements has, unless it says otherwise."""
    if allow_tf32 and element is TF32.element:
        return TF32
    for candidate in all_formats():
        if candidate.element is element:
            return candidate
    raise InvalidProblem(f"no installed format stores its weights as {element}")


def _load(entry: metadata.EntryPoint, earlier: Mapping[str, Format]) -> Format:
    found, name = entry.load(), entry.name
    if not isinstance(found, Format):
        raise TypeError("it is not an instance of Format")
    if lacking := [member for member in _REQUIRED_MEMBERS if not hasattr(found, member)]:
        raise TypeError(f"it lacks {', '.join(lacking)}")
    if found.name != name or not re.fullmatch("[a-z][a-z0-9_]*", name):
        raise ValueError("its name must be its entry point's, in lower-case letters and digits")
    if taken := _find(name, (*_BUILT_IN, *earlier.values())):
        raise ValueError(f"{name} is a name of the format {taken}")
    return found


def _find(value: object, formats: tuple[Format, ...]) -> Format | None:
    by_spelling = _by_spelling(formats)
    return by_spelling.get(str(value)) or by_spelling.get(plain_spelling(value))


@cache
def _by_spelling(formats: tuple[Format, ...]) -> dict[str, Format]:
    """The earlier format keeps a name that two claim."""
    return {
        spelling: each
        for each in reversed(formats)
        for spelling in (each.name, plain_spelling(each.name), *each.spellings)
    }

"""A checkpoint's safetensors files, read one tensor at a time."""

import json
import math
import re
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from gemmtune_kernels.values.errors import InvalidProblem

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_NUMPY_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class StoredTensor(NamedTuple):
    name: str
    path: Path
    offset_bytes: int
    shape: tuple[int, ...]
    dtype: str
    """NumPy's name for the type, or the file's for one that gemmtune has no use for."""
    written_at_ns: int
    """The file's time. Once that changes, the offset means nothing."""

    def read(self) -> Any:
        """NumPy reads the bytes, since safetensors gives FP8 tensors to PyTorch alone."""
        if self.dtype not in _NUMPY_TYPES.values():
            raise InvalidProblem(f"{self.name} is stored as {self.dtype}, which gemmtune lacks")
        import_module("ml_dtypes")  # It teaches NumPy the names of the small floats.
        try:
            if self.path.stat().st_mtime_ns != self.written_at_ns:
                raise InvalidProblem(f"{self.path} has changed since it was opened")
            values = import_module("numpy").fromfile(
                self.path, self.dtype, math.prod(self.shape), offset=self.offset_bytes
            )
        except OSError as error:
            raise InvalidProblem(f"cannot read {self.path}: {error}") from None
        return values.reshape(self.shape)


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidProblem(f"cannot read {path}: {error}") from None
    if not isinstance(document, dict):
        raise InvalidProblem(f"{path} must hold an object")
    return document


def tensors_in(folder: Path) -> dict[str, StoredTensor]:
    """Only the files' headers are read. Beside an index, other files are other copies."""
    indexed = _index_of(folder)
    paths = sorted(set(indexed.values())) or _files_without_index(folder)
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        for tensor in _tensors_of_file(path):
            if indexed.get(tensor.name, path) != path:
                continue
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise InvalidProblem(f"both {first.path.name} and {path.name} hold {tensor.name}")
    for name in sorted(indexed.keys() - tensors.keys()):
        raise InvalidProblem(f"{indexed[name].name} lacks {name}, which {_INDEX} places there")
    return tensors


def _index_of(folder: Path) -> dict[str, Path]:
    """Each tensor's file, if the folder has an index."""
    if not (folder / _INDEX).is_file():
        return {}
    files = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise InvalidProblem(f"{folder / _INDEX} has no weight_map")
    indexed = {name: folder / str(file) for name, file in files.items()}
    # Transformers leaves the index behind when it saves one file in place of shards.
    is_stale = (folder / _SINGLE_FILE).is_file() and not any(map(Path.exists, indexed.values()))
    return {} if is_stale else indexed


def _files_without_index(folder: Path) -> list[Path]:
    if (folder / _SINGLE_FILE).is_file():
        return [folder / _SINGLE_FILE]
    paths = sorted(folder.glob("*.safetensors"))
    if not paths:
        raise InvalidProblem(f"{folder} holds no safetensors file")
    totals = [int(found[1]) for path in paths if (found := re.search(r"-of-(\d+)$", path.stem))]
    if len(totals) < max(totals, default=0):
        raise InvalidProblem(f"{folder} holds only {len(totals)} of its {max(totals)} shards")
    return paths


def _tensors_of_file(path: Path) -> list[StoredTensor]:
    """The library checks that the tensors follow one another without gaps, to the file's end."""
    try:
        safetensors = import_module("safetensors")
    except ImportError as error:
        raise ImportError(f"reading a checkpoint needs gemmtune[models]: {error}") from error
    tensors = []
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            status = path.stat()
            offset_bytes, written_at_ns = status.st_size, status.st_mtime_ns
            for name in reversed(file.offset_keys()):
                view = file.get_slice(name)
                shape, dtype = tuple(view.get_shape()), view.get_dtype()
                bits = re.search(r"\d+", dtype)  # Only BOOL, of one byte, names none.
                offset_bytes -= math.prod(shape) * (int(bits[0]) if bits else 8) // 8
                dtype = _NUMPY_TYPES.get(dtype, dtype)
                tensors.append(StoredTensor(name, path, offset_bytes, shape, dtype, written_at_ns))
    except (OSError, safetensors.SafetensorError) as error:
        raise InvalidProblem(f"cannot read {path}: {error}") from None
    return tensors[::-1]

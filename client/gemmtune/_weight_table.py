"""Experts' weights that lie apart in memory."""

from collections.abc import Iterable
from typing import Any

from gemmtune_kernels.arguments import StridedPtr
from gemmtune_kernels.dtypes import HALF_ELEMENTS
from gemmtune_kernels.errors import InvalidProblem
from gemmtune_kernels.layout import alignment_class
from gemmtune_kernels.runtime import driver
from gemmtune_kernels.runtime.arrays import ArrayView, framework_of


class WeightTable:
    """A pointer and a stride for each expert's [n, k] matrix, for `Client.grouped_linear`.

    The matrices are kept alive and never copied. Making a table synchronises the current stream.
    """

    def __init__(self, matrices: Iterable[Any]) -> None:
        self.matrices = tuple(matrices)
        if not self.matrices:
            raise InvalidProblem("a weight table needs at least one matrix")
        framework = framework_of(self.matrices[0])
        views = [framework_of(matrix).view(matrix) for matrix in self.matrices]
        _, shape, _, dtype, ordinal = views[0]
        if len(shape) != 2 or dtype not in HALF_ELEMENTS:
            raise InvalidProblem(f"expert 0 must be bf16 or fp16 [n, k], not {dtype} {list(shape)}")
        entries = [_entry(expert, view, views[0]) for expert, view in enumerate(views)]
        contents = b"".join(entry.pack() for entry in entries)

        self._entries = framework.empty((len(contents),), "uint8", ordinal)
        self.address = framework.view(self._entries).address
        _upload(self.address, contents, ordinal, framework.stream(ordinal))
        alignment = alignment_class(*(entry.address | 2 * entry.stride for entry in entries))
        self.view = ArrayView(alignment, (len(views), *shape), (0, 0, 1), dtype, ordinal)
        """The experts as one array, at an address that is as badly aligned as their worst row."""


def _entry(expert: int, view: ArrayView, first: ArrayView) -> StridedPtr:
    if (view.shape, view.dtype, view.ordinal) != (first.shape, first.dtype, first.ordinal):
        raise InvalidProblem(f"expert {expert} differs from expert 0 in its shape, type or GPU")
    (n, k), (row_stride, column_stride) = view.shape, view.strides
    if (k > 1 and column_stride != 1) or (n > 1 and row_stride < k):
        raise InvalidProblem(f"expert {expert} must have contiguous rows, not {list(view.strides)}")
    return StridedPtr(view.address, max(row_stride if n > 1 else k, 1))


def _upload(address: int, contents: bytes, ordinal: int, stream: int) -> None:
    with driver.primary_context(ordinal).entered():
        driver.call("cuMemcpyHtoDAsync", address, contents, len(contents), stream)
        driver.call("cuStreamSynchronize", stream)

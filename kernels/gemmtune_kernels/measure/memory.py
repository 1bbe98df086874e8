"""Where a trial's arrays lie: the little that NumPy and CuPy do not do alike."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy

from gemmtune_kernels.dtypes import Element
from gemmtune_kernels.measure import elements
from gemmtune_kernels.measure.elements import Array


class Comparison(NamedTuple):
    """Three matrices of one shape."""

    bits: Array
    expected: Array
    tolerance: Array


class Memory(Protocol):
    xp: Any
    """NumPy or CuPy."""

    def address(self, array: Array) -> int: ...

    def to_host(self, array: Array) -> Array: ...

    def synchronize(self) -> None: ...

    def erf(self, values: Array) -> Array: ...

    def poison(self, bits: Array) -> None:
        """Set every bit, which makes a NaN of every element type."""

    def decode(self, bits: Array, element: Element) -> Array:
        """A matrix's exact values, in a new float64 array."""

    def worst_errors(
        self, comparisons: Iterable[Comparison], count: int, element: Element
    ) -> list[tuple[float, int]]:
        """For each of `count` comparisons, the largest error / tolerance and its flat index.

        An element that is not finite is infinitely wrong.
        """


class HostMemory:
    """For kernels that are emulated, and for testing the verification itself."""

    xp: Any = numpy

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def to_host(self, array: Array) -> Array:
        return array

    def synchronize(self) -> None:
        pass

    def erf(self, values: Array) -> Array:
        return numpy.vectorize(math.erf, otypes=[float])(values)

    def poison(self, bits: Array) -> None:
        bits.fill(numpy.iinfo(bits.dtype).max)

    def decode(self, bits: Array, element: Element) -> Array:
        return elements.decode(bits, element)

    def worst_errors(
        self, comparisons: Iterable[Comparison], count: int, element: Element
    ) -> list[tuple[float, int]]:
        worst = []
        for bits, expected, tolerance in comparisons:
            errors = abs(self.decode(bits, element) - expected) / tolerance
            errors[numpy.isnan(errors)] = math.inf
            worst.append((float(errors.max()), int(errors.argmax())))
        return worst

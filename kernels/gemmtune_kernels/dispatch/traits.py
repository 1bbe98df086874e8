"""The least that must be read of an argument on every call: where it lies, and what it is like.

Readings are plain tuples of the frameworks' own objects, which are several times quicker to make
than views. They are only ever compared. Checking is left to the first call with such traits.
"""

from collections.abc import Callable, Hashable
from typing import Any

from gemmtune_kernels.dispatch.arguments import Array
from gemmtune_kernels.formats.fp8_activations import Fp8Activations
from gemmtune_kernels.formats.weight import Weight
from gemmtune_kernels.runtime.arrays import TORCH, framework_of
from gemmtune_kernels.values.layout import MAX_ALIGNMENT_BYTES

Place = Any
"""An array's address, or a tuple of places."""
Traits = Hashable
"""Equal for arguments that differ in nothing else, and are aligned alike."""
Reading = tuple[Place, Traits]
Reader = Callable[[Any], Reading]

ABSENT = (0, None)
_MISALIGNMENT = MAX_ALIGNMENT_BYTES - 1


def read_all(*arguments: object) -> Reading:
    """Several arguments as one. Any may be None."""
    places: tuple[Place, ...] = ()
    traits: tuple[Traits, ...] = ()
    for argument in arguments:
        place, trait = ABSENT if argument is None else READERS[type(argument)](argument)
        places += (place,)
        traits += (trait,)
    return places, traits


def _read_tensor(x: Array) -> Reading:
    at = x.data_ptr()
    strides = x.is_contiguous() or x.stride()
    return at, (at & _MISALIGNMENT if at else None, x.shape, strides, x.dtype, x.get_device())


def _read_cupy(x: Array) -> Reading:
    memory = x.data
    at = memory.ptr
    return at, (at & _MISALIGNMENT if at else None, x.shape, x.strides, x.dtype, memory.device_id)


def _read_weight(weight: Weight) -> Reading:
    place, traits = read_all(*weight.arrays())
    return place, (traits, type(weight), weight.traits())


def _read_fp8_activations(x: Fp8Activations) -> Reading:
    place, traits = read_all(x.data, x.scales)
    return place, (traits, x.scaling)


class _Readers(dict[type, Reader]):
    def __missing__(self, kind: type) -> Reader:
        return self._learn

    def _learn(self, argument: object) -> Reading:
        reader: Reader = _read_weight
        if not isinstance(argument, Weight):
            reader = _read_tensor if framework_of(argument) is TORCH else _read_cupy
        self[type(argument)] = reader
        return reader(argument)


READERS = _Readers({Fp8Activations: _read_fp8_activations})

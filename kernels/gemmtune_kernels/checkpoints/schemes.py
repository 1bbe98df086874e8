"""A way in which a checkpoint stores a layer: what it launches, and how it is read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from gemmtune_kernels.checkpoints.stored_layer import StoredLayer
from gemmtune_kernels.formats.weight import Weight
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.errors import InvalidProblem


class Scheme(ABC):
    @abstractmethod
    def problem_fields(self, k: int, tokens: Element, interleaved: bool) -> dict[str, Any]:
        """The format's fields of the problem that 16-bit tokens launch with such a weight.

        `interleaved` says that `interleave_gate_up` has joined two of them.
        """

    @abstractmethod
    def read(self, layer: StoredLayer, a_dtype: object) -> Weight:
        """Takes from the layer each tensor that has a meaning in this scheme."""

    @property
    def in_activation_order(self) -> bool:
        return False

    def with_16_bit_tokens(self) -> Self:
        """As it is launched where no kernel takes its tokens in 8 bits."""
        return self


@dataclass(frozen=True)
class Lacking(Scheme):
    """A format that gemmtune has no kernels for."""

    name: str

    def problem_fields(self, k: int, tokens: Element, interleaved: bool) -> NoReturn:
        raise InvalidProblem(self.refusal)

    def read(self, layer: StoredLayer, a_dtype: object) -> NoReturn:
        raise InvalidProblem(self.refusal)

    @property
    def refusal(self) -> str:
        return f"quantised as {self.name[:80]}, which gemmtune lacks"

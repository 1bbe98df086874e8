"""One GEMM of a model, before it is shared among GPUs or given a type."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Self

from gemmtune_kernels.values.layout import Activation


class Split(Enum):
    """What tensor parallelism divides."""

    NOTHING = auto()
    OUTPUTS = auto()
    INPUTS = auto()
    UNKNOWN = auto()


class Role(Enum):
    ORDINARY = auto()
    HEAD = auto()
    ROUTER = auto()
    """It chooses experts."""
    KEPT_PLAIN = auto()
    """Quantisers pass it by, as they do a router."""


@dataclass(frozen=True)
class Part:
    """The output features that one of a model's modules gives."""

    name: str
    n: int
    heads: int = 0
    """Where they are divided only between heads, the number of those."""
    is_kv: bool = False
    """Where there are too few KV heads to go round, GPUs hold copies."""
    saved_as: str = field(default="", compare=False)
    """Its module's whole name in a checkpoint, where that is known."""


@dataclass(frozen=True)
class Projection:
    """One or more linear modules with the same input, which a server runs as one."""

    name: str
    parts: tuple[Part, ...]
    k: int
    split: Split
    bias: bool = False
    activation: Activation = Activation.NONE
    role: Role = Role.ORDINARY
    batch: int = 1
    experts: int = 0
    rows_per_token: int = 1
    gathers_tokens: bool = False
    one_module: bool = False
    """Whether the model itself keeps all the parts in one matrix."""
    is_linear: bool = True
    """Whether Transformers multiplies by calling a plain `nn.Linear`."""
    own_forward: bool = False
    """Whether these experts lack the interface that Transformers gives to most."""
    tied: bool = False
    """Whether its weight is also the embedding."""
    layer: str = field(default="", compare=False)
    """What leads its name in the model, such as `layers.3.`."""

    @property
    def n(self) -> int:
        return sum(part.n for part in self.parts)

    @property
    def modules(self) -> Sequence[Part]:
        """One part for each, under the module's name."""
        return [replace(self.parts[0], name=self.name)] if self.one_module else self.parts

    @property
    def precedes_routing_weights(self) -> bool:
        """Whether this is the experts' down projection."""
        return bool(self.experts) and not self.gathers_tokens

    def apart(self) -> list[Self]:
        """Each module on its own, with no activation."""
        plain = replace(self, activation=Activation.NONE)
        if self.one_module:
            return [plain]
        return [replace(plain, name=part.name, parts=(part,)) for part in self.parts]


@dataclass(frozen=True)
class Structure:
    """What one step of a model multiplies."""

    projections: list[Projection]
    """Each as often as it runs."""
    defaulted_sizes: dict[str, int]
    notes: tuple[str, ...] = ()


def linear(name: str, n: int, k: int, split: Split, *, bias: bool = False) -> Projection:
    return Projection(name, (Part(name, n),), k, split, bias)

"""What the benchmark has to know of an inference server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.engines.cases import Case


class Start(NamedTuple):
    """One engine, about to be started."""

    case: Case
    side: str
    model: Path
    cache_tokens: int
    compile_cache: Path
    serving: bool


@dataclass(frozen=True)
class Server:
    name: str
    entry_points: str
    """The group in which it looks for plug-ins."""
    cases: Callable[[int, int], dict[str, Case]]
    """Given the layers of the dense model, and of the one with experts."""
    arguments: Callable[[Start], Mapping[str, Any]]
    environment: Callable[[Start], Mapping[str, str]]
    usable_bytes: Callable[[int], float]
    """How much of a GPU's memory it gives to weights and the KV cache, by default."""
    can_serve: bool = False
    """Whether its package has a `serving` beside its `steps`."""

    @property
    def package(self) -> str:
        return self.name.lower()

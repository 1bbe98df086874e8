"""Match a module against the lists in a `quantization_config`."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Sequence

from gemmtune_kernels.values.errors import InvalidProblem

_WRAPPER = re.compile(r"^(?:(?:model|language_model|transformer|decoder|gpt_neox|thinker)\.)+")
"""What leads a layer's name depends on the class that loaded the model, so it is not compared."""


def without_wrappers(name: str) -> str:
    return _WRAPPER.sub("", name)


class Module:
    """Every full name that one module may go by, such as `model.layers.3.mlp.down_proj`."""

    def __init__(self, *names: str) -> None:
        self.names = names
        self.runs: set[str] = set()
        self.leading_runs: set[str] = set()
        for path in set(map(without_wrappers, names)):
            parts = path.split(".")
            for start, stop in itertools.combinations(range(len(parts) + 1), 2):
                (self.runs if start else self.leading_runs).add(".".join(parts[start:stop]))
        self.runs |= self.leading_runs

    def starts_with(self, prefix: str) -> bool:
        """Letter by letter, since AutoRound names several blocks by all that their names share."""
        start = without_wrappers(f"{prefix}.").rstrip(".")
        return any(run.startswith(start) for run in self.leading_runs)


class ModulePatterns:
    """Names or runs of names (`self_attn`, `model.layers.0.mlp`), globs, and `re:` patterns."""

    def __init__(self, patterns: Sequence[str]) -> None:
        expressions = [text.removeprefix("re:") for text in patterns if text.startswith("re:")]
        try:
            self._expressions = [re.compile(expression) for expression in expressions]
        except re.error as error:
            raise InvalidProblem(f"quantization_config has a bad pattern: {error}") from None
        names = [text.strip(".") for text in patterns if not text.startswith("re:")]
        # `model.layers.0` starts at the model's root, so it spares a vision tower's first layer.
        self._from_root = _Names(without_wrappers(name) for name in names if _WRAPPER.match(name))
        self._anywhere = _Names(name for name in names if not _WRAPPER.match(name))

    def __contains__(self, module: Module) -> bool:
        return (
            self._from_root.match(module.leading_runs)
            or self._anywhere.match(module.runs)
            or any(pattern.match(name) for pattern in self._expressions for name in module.names)
        )


class _Names:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._globs = [re.compile(fnmatch.translate(name)) for name in self._names if "*" in name]

    def match(self, runs: set[str]) -> bool:
        return not runs.isdisjoint(self._names) or any(
            glob.match(run) for glob in self._globs for run in runs
        )

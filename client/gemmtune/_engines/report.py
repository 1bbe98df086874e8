"""The table that a plug-in prints at start-up."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gemmtune.protocol.answer import Answer, Source

_NUMBERED = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclass
class Report:
    taken: dict[str, str] = field(default_factory=dict)
    """Each layer's name, with its format."""
    left: dict[str, str] = field(default_factory=dict)
    """Each layer's name, with the reason."""

    def table(
        self,
        heading: str,
        origin: str,
        answers: Iterable[Answer],
        elapsed_s: float,
        refused: Sequence[str],
    ) -> str:
        rows = [("layers", "count", "")]
        for verb, layers in (("taken", self.taken), ("left", self.left)):
            alike = Counter((_NUMBERED.sub("*", name), text) for name, text in layers.items())
            rows += [(name, str(count), f"{verb}: {text}") for (name, text), count in alike.items()]
        width = max(len(name) for name, _, _ in rows)
        lines = [f"  {name:{width}}  {count:>5}  {text}".rstrip() for name, count, text in rows]
        if refused:
            lines.append(f"  refused when called: {', '.join(refused)}")

        sources = Counter(_how_known(answer) for answer in answers)
        counts = ", ".join(f"{sources[how]} {how}" for how in ("measured", "nearest", "estimated"))
        summary = [f"  results: {origin}", f"  problems: {counts}; ready in {elapsed_s:.1f} s"]
        return "\n".join([heading, *lines, *summary])


def _how_known(answer: Answer) -> str:
    if answer.source.is_hit:
        return "measured"
    return "estimated" if answer.source is Source.ESTIMATED else "nearest"

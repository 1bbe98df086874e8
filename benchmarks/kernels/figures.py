"""What a run measured, as it is saved in JSON."""

import json
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Row:
    layer: str
    tokens: int
    times_us: dict[str, float] = field(default_factory=dict)
    specs: dict[str, str] = field(default_factory=dict)


@dataclass
class Figures:
    """Those of one table on one card."""

    table: str
    card: str
    versions: str
    rows: list[Row] = field(default_factory=list)
    missing_peers: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    tuning_s: float = 0.0
    timing_s: float = 0.0

    def speed_ups(self, contender: str, rival: str, tokens: Collection[int]) -> list[float]:
        return [
            row.times_us[rival] / row.times_us[contender]
            for row in self.rows
            if row.tokens in tokens and {contender, rival} <= row.times_us.keys()
        ]


def save(path: Path, run: Iterable[Figures]) -> None:
    path.write_text(json.dumps([asdict(figures) for figures in run], indent=1))


def load(paths: Iterable[Path]) -> list[Figures]:
    """Where several files hold a table for the same card, the last one counts."""
    latest = {}
    for path in paths:
        for saved in json.loads(path.read_text()):
            figures = Figures(**saved | {"rows": [Row(**row) for row in saved["rows"]]})
            latest[figures.card, figures.table] = figures
    return list(latest.values())

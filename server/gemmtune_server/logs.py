"""The log, on standard error: lines for people, or a JSON object a line for a collector."""

import logging
from dataclasses import dataclass
from enum import StrEnum


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True, slots=True)
class LogSettings:
    format: LogFormat = LogFormat.TEXT
    level: LogLevel = LogLevel.WARNING


_current = LogSettings()


def configure(settings: LogSettings) -> None:
    global _current
    _current = settings
    handler = logging.StreamHandler()
    handler.setFormatter(_formatter(settings.format))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("gemmtune_server").setLevel(settings.level.name)
    logging.getLogger("dbos").addHandler(logging.NullHandler())  # Or it adds one of its own.


def current() -> LogSettings:
    """What a subprocess should `configure`."""
    return _current


def _formatter(kind: LogFormat) -> logging.Formatter:
    if kind is LogFormat.TEXT:
        return logging.Formatter("%(asctime)s %(levelname)s %(name)s[%(process)d]: %(message)s")
    from pythonjsonlogger.json import JsonFormatter

    return JsonFormatter(
        ["levelname", "name", "process", "message"],
        rename_fields={"levelname": "level", "name": "logger", "exc_info": "exception"},
        timestamp="time",
    )

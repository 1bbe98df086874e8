"""The entry points that inference servers call in each of their processes.

They lie outside the `gemmtune` package, so that a plug-in that is off imports nothing at all.
"""

import os

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def is_enabled() -> bool:
    value = os.environ.get("GEMMTUNE_ENABLE", "").strip().lower()
    if value not in (*_ON, *_OFF):
        raise ValueError(f"GEMMTUNE_ENABLE must be 1 or 0, not {value[:40]!r}")
    return value in _ON


def vllm() -> None:
    if is_enabled():
        from gemmtune.vllm import install

        install()


def sglang() -> None:
    try:
        if is_enabled():
            from gemmtune.sglang import install

            install()
    except Exception as error:  # SGLang would only log it, and serve without us.
        raise SystemExit(str(error)) from error

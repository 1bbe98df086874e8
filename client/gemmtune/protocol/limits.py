"""The limits that a server enforces, and that a client must therefore keep to."""

MAX_FAMILIES = 64
MAX_FAMILY_LENGTH = 64
MAX_COUNT_PER_REPORT = 10**10
"""Of one problem's lookups, calls, captures or rejections."""
MAX_MODEL_GPUS = 4096
MAX_MODEL_LAYERS = 256
MAX_TEXT_BYTES = 256
"""Of each name or reason that the read token can store."""

BUSY = "the server is busy"
"""How the details of a RESOURCE_EXHAUSTED begin if the same call may succeed in a moment."""


def fitted_text(text: str) -> str:
    """As much of it as a server stores, on one line."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return printable.encode()[:MAX_TEXT_BYTES].decode(errors="ignore")

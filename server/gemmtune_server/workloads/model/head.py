"""Whether a model has an output head, which a config tells only by the names of its classes."""

import re
from collections.abc import Mapping
from typing import Any

from gemmtune_kernels.checkpoints.settings import sections_of

_LANGUAGE_MODEL = re.compile("CausalLM|Generation|MaskedLM|LMHead|DoubleHeads|ChatGLM")
_OTHER_TASK = re.compile(r"(?:Classification|QuestionAnswering)\b")
_BARE_MODEL = re.compile(r"Model\b")


def has_head(config: Mapping[str, Any]) -> bool | None:
    """False for a model that embeds or classifies text, and None if its names do not say."""
    names = [str(section.get("architectures") or "") for section in sections_of(config)]
    if any(map(_LANGUAGE_MODEL.search, names)):
        return True
    # A wrapper may be called a model, as InternVLChatModel is, and yet predict tokens.
    if any(map(_OTHER_TASK.search, names)) or _BARE_MODEL.search(names[-1]):
        return False
    return None if names[-1] else True

"""What a checkpoint calls the weights that Transformers renames as it loads them."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


def saved_names(model: Any, weights: set[str]) -> dict[str, str]:
    """The module in which `save_pretrained` puts each weight, or that of its first expert."""
    loading = get_model_conversion_mapping(model, add_legacy=False)
    saving = [each.reverse_transform() for each in reversed(loading)]
    renamings = [each for each in saving if isinstance(each, WeightRenaming)]
    converters = [each for each in saving if isinstance(each, WeightConverter)]
    saved = {name: rename_source_key(name, renamings, converters, reverse=True) for name in weights}
    return {name: key.replace("*", "0").removesuffix(".weight") for name, (key, _) in saved.items()}

"""Match a module against the lists in a `quantization_config`."""

import fnmatch
import itertools
import re
from collections.abc import Iterator

from gemmtune_server.workloads.workload import WorkloadError

_WRAPPERS = ("", "model.", "language_model.model.", "model.language_model.", "transformer.")
_WRAPPER = re.compile(r"^(?:(?:model|language_model|transformer|decoder|gpt_neox|thinker)\.)+")
_OTHER_NAMES = {
    "layers": ("h",),
    "self_attn": ("attn", "self_attention"),
    "mlp": ("block_sparse_moe", "feed_forward"),
    "experts": ("experts.0",),  # The first expert speaks for all, as they run in one GEMM.
    "shared_experts": ("shared_expert",),
    "q_proj": ("qkv_proj", "c_attn", "query_key_value"),
    "k_proj": ("qkv_proj", "c_attn", "query_key_value"),
    "v_proj": ("qkv_proj", "c_attn", "query_key_value"),
    "o_proj": ("out_proj", "c_proj", "dense"),
    "gate_proj": ("gate_up_proj", "w1"),
    "up_proj": ("gate_up_proj", "w3", "fc1", "c_fc", "dense_h_to_4h"),
    "down_proj": ("w2", "fc2", "c_proj", "dense_4h_to_h"),
    "in_proj_qkvz": ("in_proj_qkv",),
    "in_proj_ba": ("in_proj_b",),
}


class ModulePatterns:
    """Names or runs of names (`self_attn`, `model.layers.0.mlp`), globs, and `re:` patterns."""

    def __init__(self, patterns: object) -> None:
        texts = [str(text) for text in patterns] if isinstance(patterns, list) else []
        expressions = [text.removeprefix("re:") for text in texts if text.startswith("re:")]
        names = [_WRAPPER.sub("", text.strip(".")) for text in texts if not text.startswith("re:")]
        self._names = set(names)
        self._globs = [re.compile(fnmatch.translate(name)) for name in names if "*" in name]
        try:
            self._expressions = [re.compile(expression) for expression in expressions]
        except re.error as error:
            raise WorkloadError(f"quantization_config has a bad pattern: {error}") from None

    def __contains__(self, path: str) -> bool:
        """`path` is in Llama's names, such as `layers.3.mlp.down_proj`."""
        return bool(self._names or self._expressions) and any(map(self._match, _spellings(path)))

    def _match(self, path: str) -> bool:
        names = path.split(".")
        ends = itertools.combinations(range(len(names) + 1), 2)
        runs = {".".join(names[start:stop]) for start, stop in ends}
        return (
            not runs.isdisjoint(self._names)
            or any(glob.match(run) for glob in self._globs for run in runs)
            or any(
                expression.match(wrapper + path)
                for expression in self._expressions
                for wrapper in _WRAPPERS
            )
        )


def _spellings(path: str) -> Iterator[str]:
    choices = [(name, *_OTHER_NAMES.get(name, ())) for name in path.split(".")]
    return map(".".join, itertools.product(*choices))

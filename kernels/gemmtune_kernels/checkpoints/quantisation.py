"""Which of a model's modules are quantised, and how."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gemmtune_kernels.checkpoints.config_groups import check_config, scheme_of_group
from gemmtune_kernels.checkpoints.methods import (
    LISTS_OF_BLOCKS,
    LISTS_OF_UNQUANTISED,
    scheme_of_experts,
    scheme_of_method,
)
from gemmtune_kernels.checkpoints.modelopt import quantises_only_kv_cache
from gemmtune_kernels.checkpoints.module_names import Module, ModulePatterns
from gemmtune_kernels.checkpoints.schemes import Lacking, Scheme
from gemmtune_kernels.checkpoints.settings import Settings
from gemmtune_kernels.values.errors import InvalidProblem

_REGEX_SIGN = re.compile(r"[\\^$+?\[(|]|\.\*")
_EMBEDDINGS = r"re:(.*\.)?(embed_(tokens\w*|in|positions)|wte|wpe|\w*embeddings?)$"
"""Stands for the class `Embedding`, since a checkpoint holds only its modules' names."""


class _Rule(NamedTuple):
    modules: ModulePatterns
    scheme: Scheme | None


class Quantisation:
    """A `quantization_config` as ordered rules, of which the first that names a module decides.

    Attributes:
        blocks: If there are any, a layer whose name starts with none of them is quantised only
            where a rule names it.
        covers_head: Whether the output head is quantised without a rule that names it.
        method: Its `quant_method`, less the name of any kernel.
        unknown: Settings whose names are not known, each with its value.
    """

    def __init__(self, config: object) -> None:
        if not isinstance(config, Mapping | None):
            raise InvalidProblem(f"quantization_config must be an object, not {config!r:.40}")
        settings = Settings(config or {})
        settings = settings.overridden_by(settings.section("quantization"))  # ModelOpt's own file.
        method = settings.word("quant_method") or settings.word("quant_library")
        self.method = method.removesuffix("_marlin")
        self._rules: list[_Rule] = []
        self._default: Scheme | None = None
        self._add([name for each in LISTS_OF_UNQUANTISED for name in settings.names(each)], None)
        lists = next(filter(None, map(settings.names, LISTS_OF_BLOCKS)), [])
        self.blocks = [name.strip() for text in lists for name in text.split(",")]
        has_groups = bool(settings.get("config_groups"))
        self.covers_head = settings.flag("lm_head") or (has_groups and "ignore" in settings.values)
        groups_decide = has_groups and not settings.get("quant_algo")
        if groups_decide or settings.word("quant_method") == "compressed-tensors":
            self._read_groups(settings)
        elif settings.values and not quantises_only_kv_cache(settings):
            self._read_method(settings)
        self._not_understood = settings.not_understood
        self.unknown = [each for each, known in settings.not_understood.items() if not known]

    def require_understood(self, *, allow_unknown: bool = False) -> None:
        """Refuse settings that change what the tensors mean, and unknown ones, which might."""
        allowed = self.unknown if allow_unknown else ()
        if settings := ", ".join(each for each in self._not_understood if each not in allowed):
            raise InvalidProblem(
                f"quantization_config has {settings}, which gemmtune does not understand"
            )

    @property
    def schemes(self) -> list[Scheme]:
        """Each one that some module may have."""
        schemes = [*(rule.scheme for rule in self._rules), self._default]
        return list(dict.fromkeys(filter(None, schemes)))

    def scheme_of(self, module: Module, *, only_if_named: bool = False) -> Scheme | None:
        """None for a module that is left as it is."""
        for rule in self._rules:
            if module in rule.modules:
                return rule.scheme
        return None if only_if_named else self._default

    def _add(self, patterns: list[str], scheme: Scheme | None) -> None:
        self._rules.append(_Rule(ModulePatterns(patterns), scheme))

    def _read_groups(self, settings: Settings) -> None:
        """Names go before patterns, and those before classes, whichever group holds them."""
        check_config(settings)
        groups = settings.section("config_groups")
        patterns: dict[str, Scheme | None] = {}
        of_embeddings: Scheme | None = None
        for name, values in groups.values.items():
            scheme: Scheme | None
            if isinstance(values, list):
                targets, scheme = groups.names(name), Lacking(f"the preset {name}")
            else:
                group = groups.section(name)
                targets, scheme = group.names("targets"), scheme_of_group(group, settings)
            self._add([target for target in targets if not target.startswith("re:")], scheme)
            patterns |= {target: scheme for target in targets if target.startswith("re:")}
            if "Linear" in targets or not targets:
                self._default = scheme
            if "Embedding" in targets:
                of_embeddings = scheme
        for pattern in sorted(patterns):
            self._add([pattern], patterns[pattern])
        if of_embeddings:
            self._add([_EMBEDDINGS], of_embeddings)

    def _read_method(self, settings: Settings) -> None:
        self._default = scheme_of_method(settings)
        exceptions = settings.section("dynamic")  # GPTQModel's: `-:` skips, and `+:` overrides.
        self._add([f"re:{text[2:]}" for text in exceptions.values if text.startswith("-:")], None)
        for text in exceptions.values:
            if not text.startswith("-:"):
                scheme = scheme_of_method(settings.overridden_by(exceptions.section(text)))
                self._add([f"re:{text.removeprefix('+:')}"], scheme)
        if experts := scheme_of_experts(settings):
            self._add(["experts"], experts)
        for own_section in ("extra_config", "quantized_layers"):  # AutoRound's, and ModelOpt's.
            self._read_layers(settings, settings.section(own_section))
        if settings.word("quant_algo") == "mixed_precision":
            self._default = None
        if settings.word("quant_method") == "mxfp4":  # It knows no other layers.
            self._add(["experts"], self._default)
            self._default = None
        if names := settings.names("modules_in_block_to_quantize"):
            self._add(names, self._default)
            self._default = None

    def _read_layers(self, settings: Settings, layers: Settings) -> None:
        """Each has settings of its own. There may be thousands, so those alike share a rule."""
        by_scheme: dict[Scheme | None, list[str]] = {}
        for text in layers.values:
            own = settings.overridden_by(layers.section(text))
            scheme = None if own.integer("bits", default=0) >= 16 else scheme_of_method(own)
            pattern = f"re:.*(?:{text})" if _REGEX_SIGN.search(text) else text
            by_scheme.setdefault(scheme, []).append(pattern)
        for scheme, patterns in by_scheme.items():
            self._add(patterns, scheme)

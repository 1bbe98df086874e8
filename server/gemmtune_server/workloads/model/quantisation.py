"""The types that each of a model's projections is launched with."""

import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gemmtune_kernels.checkpoints.fp4_schemes import Mxfp4, Nvfp4
from gemmtune_kernels.checkpoints.grouping import WHOLE_ROW
from gemmtune_kernels.checkpoints.integer_schemes import PackQuantized, W4Afp8
from gemmtune_kernels.checkpoints.module_names import Module
from gemmtune_kernels.checkpoints.quantisation import Quantisation
from gemmtune_kernels.checkpoints.scaled_schemes import ScaledFp8, ScaledInt8
from gemmtune_kernels.checkpoints.schemes import Scheme
from gemmtune_kernels.checkpoints.settings import find_settings, model_setting
from gemmtune_kernels.formats import parse_format
from gemmtune_kernels.formats.format import Format
from gemmtune_kernels.formats.fp4 import Fp4Format
from gemmtune_kernels.formats.integer_weight import group_size_for_shard
from gemmtune_kernels.formats.packed import cuts_a_group
from gemmtune_kernels.formats.scaled import Tokens
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import Scaling
from gemmtune_server.workloads.files import parse_json, read_text
from gemmtune_server.workloads.model.projection import Part, Projection, Role
from gemmtune_server.workloads.model.sharding import Cut
from gemmtune_server.workloads.workload import Options, WorkloadError

Storage = Scheme | Format | None
"""As a checkpoint has it, in another package's format, or in the model's own type."""

_WRAPPERS = (
    *("", "model.", "language_model.model.", "model.language_model.", "thinker.model."),
    *("transformer.", "model.decoder.", "gpt_neox.", "backbone."),
)
_OTHER_NAMES = {
    "layers": ("h",),
    "self_attn": ("attn", "self_attention"),
    "mlp": ("block_sparse_moe", "feed_forward"),
    "experts": ("experts.0",),  # The first expert speaks for all, as they run in one GEMM.
    "shared_experts": ("shared_expert",),
    "qkv_proj": ("c_attn", "query_key_value"),
    "o_proj": ("out_proj", "c_proj", "dense"),
    "gate_up_proj": ("gate_proj", "w1"),
    "gate_proj": ("gate_up_proj", "w1"),
    "up_proj": ("gate_up_proj", "w3", "fc1", "c_fc", "dense_h_to_4h"),
    "down_proj": ("w2", "fc2", "c_proj", "dense_4h_to_h"),
    "lm_head": ("embed_out", "output", "output_layer"),
}
"""What quantisers, and models with code of their own, may call a module."""
_OF_AN_ENCODER = re.compile("vision|visual|audio")


class ModelTypes:
    """A model's own type and its quantisation, with `--dtype` in place of one or the other."""

    def __init__(
        self, document: Mapping[str, Any], folder: Path, options: Options, in_place_of_fp32: str
    ) -> None:
        asked = parse_format(options.dtype) if options.dtype else None
        self.own_dtype = model_setting(document, "dtype", "torch_dtype")
        if asked and not asked.quantised:
            self._plain, self._imposed = asked, None
        else:
            own = parse_format(self.own_dtype or "bf16")
            if own.quantised:
                raise WorkloadError(f"the model's dtype is {own.name!r}: pass --dtype bf16 or fp16")
            self._plain = parse_format(in_place_of_fp32) if own.element is Element.FP32 else own
            self._imposed = _as_stored(asked, options.group_size)
        settings = None if self._imposed else find_settings(document, folder, _read_json)
        self.quantisation = Quantisation(settings)
        self.quantisation.require_understood(allow_unknown=True)
        self.ignores_blocks = False

    def storage_of(self, projection: Projection, module: Part) -> Storage:
        is_head = projection.role is Role.HEAD
        if projection.role in (Role.ROUTER, Role.KEPT_PLAIN) or projection.tied:
            return None
        if self._imposed or not self.quantisation.schemes:
            return None if is_head else self._imposed
        names = _names_of(projection, module)
        is_covered = self.quantisation.covers_head if is_head else self._is_in_blocks(names)
        return self.quantisation.scheme_of(names, only_if_named=not is_covered)

    def find_blocks(self, projections: Iterable[Projection]) -> None:
        """Ignore blocks that seem to be the language model's, under names of its own code."""
        blocks = self.quantisation.blocks
        modules = (_names_of(each, module) for each in projections for module in each.modules)
        self.ignores_blocks = not (
            all(map(_OF_AN_ENCODER.search, blocks)) or any(map(self._is_in_blocks, modules))
        )

    def _is_in_blocks(self, module: Module) -> bool:
        blocks = self.quantisation.blocks
        return self.ignores_blocks or not blocks or any(map(module.starts_with, blocks))

    def problem_fields(
        self, projection: Projection, storage: Storage, columns: Cut, interleaved: bool
    ) -> dict[str, Any]:
        tokens = self._plain.element
        fields: dict[str, Any] = {"dtype": self._plain.name}
        if storage:
            tokens = tokens if tokens in HALF_ELEMENTS else Element.BF16
        if isinstance(storage, Scheme):
            fields = storage.problem_fields(columns.whole, tokens, interleaved)
            _require_divisible(storage, parse_format(fields["dtype"]), columns)
            if size := fields.get("group_size"):
                fields["group_size"] = _group_size_of(columns, size)
        elif storage:
            takes_tokens = storage.activations[0] in HALF_ELEMENTS
            fields = {"dtype": storage.name, "a_dtype": tokens if takes_tokens else None}
        # An expert's output may pass the range of fp16 before its routing weight shrinks it.
        widens = projection.precedes_routing_weights and tokens is Element.FP16
        return fields | {"out_dtype": Element.FP32 if widens else tokens}


def has_blocks(storage: Storage) -> bool:
    return isinstance(storage, ScaledFp8) and storage.scaling is Scaling.BLOCK


def with_16_bit_tokens(storage: Storage) -> Storage:
    return storage.with_16_bit_tokens() if isinstance(storage, Scheme) else storage


def in_activation_order(storage: Storage) -> bool:
    return isinstance(storage, Scheme) and storage.in_activation_order


def _names_of(projection: Projection, module: Part) -> Module:
    path = projection.layer + module.name
    choices = [(name, *_OTHER_NAMES.get(name, ())) for name in path.split(".")]
    spellings = [".".join(names) for names in itertools.product(*choices)]
    spellings += [module.saved_as] if module.saved_as else []
    return Module(*(wrapper + spelling for wrapper in _WRAPPERS for spelling in spellings))


def _require_divisible(scheme: Scheme, weights: Format, columns: Cut) -> None:
    if scheme.in_activation_order and columns.size < columns.whole:
        raise InvalidProblem("--tp cannot split columns in activation order: groups span them all")
    span = (columns.start, columns.stop)
    if isinstance(weights, Fp4Format) and cuts_a_group(span, weights.group_size, columns.whole):
        raise InvalidProblem(f"--tp cannot cut through {weights}'s groups of {weights.group_size}")


def _group_size_of(columns: Cut, size: int) -> int:
    if size == columns.whole:
        return columns.size
    if columns.size == columns.whole:
        return size
    return group_size_for_shard(size, (columns.start, columns.stop), columns.whole)


def _as_stored(asked: Format | None, group_size: int | None) -> Storage:
    """As a checkpoint would have the format, with its usual settings."""
    if not asked:
        return None
    size = group_size or asked.default_group_size or WHOLE_ROW
    usual = {
        "w4a16": PackQuantized(size, symmetric=True),
        "w8a16": PackQuantized(size, symmetric=True, bits=8),
        "w4a8": W4Afp8(size, symmetric=True),
        "fp8": ScaledFp8(Scaling.BLOCK, Tokens.DYNAMIC),
        "int8": ScaledInt8(Scaling.CHANNEL, Tokens.DYNAMIC),
        "nvfp4": Nvfp4(),
        "mxfp4": Mxfp4(),
    }
    return usual.get(asked.name, asked)


def _read_json(path: Path) -> Any:
    try:
        return parse_json(read_text(path))
    except WorkloadError as error:
        raise WorkloadError(f"{path.name}: {error}") from None

"""From a model's config to its problems."""

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gemmtune_kernels.checkpoints.settings import TEXT_SECTIONS
from gemmtune_kernels.formats import parse_format
from gemmtune_server.workloads.model.callers import caller_for
from gemmtune_server.workloads.model.head import has_head
from gemmtune_server.workloads.model.problems import list_problems
from gemmtune_server.workloads.model.projection import Structure
from gemmtune_server.workloads.model.quantisation import ModelTypes
from gemmtune_server.workloads.model.table.config import Config
from gemmtune_server.workloads.model.table.structure import look_up
from gemmtune_server.workloads.workload import Model, Options, Workload, WorkloadError

MAX_LAYERS = 1024


def is_config(document: object) -> bool:
    marks = {"model_type", "architectures", "hidden_size", "n_embd", *TEXT_SECTIONS}
    return isinstance(document, dict) and bool(marks & document.keys())


def read_model(
    document: dict[str, Any],
    folder: Path,
    place: str,
    name: str,
    options: Options,
    workload: Workload,
) -> None:
    """`place` is what the user wrote, and leads each message."""
    caller = caller_for(options)
    caller.check_model(document.get("model_type"))
    types = ModelTypes(document, folder, options, caller.in_place_of_fp32)
    structure = _structure(json.dumps(document), has_transformers())
    types.find_blocks(structure.projections)
    layers, left_out = list_problems(structure.projections, types, caller, place, workload)
    workload.models.append(Model(name, layers, left_out))
    for assumption in _assumptions(document, structure, types, options):
        workload.note(place, assumption)


def has_transformers() -> bool:
    return all(map(find_spec, ("torch", "transformers")))


@lru_cache(maxsize=16)
def _structure(config_json: str, may_trace: bool) -> Structure:
    """A trace takes seconds, and a model may be read for several cards."""
    document = json.loads(config_json)
    config = Config(document)
    config.check_sizes()
    if (layer_count := config.count("num_hidden_layers")) > MAX_LAYERS:
        raise WorkloadError(f"{layer_count:,} layers are more than the limit of {MAX_LAYERS:,}")
    if may_trace:
        from gemmtune_server.workloads.model.traced.building import Untraceable, known_section
        from gemmtune_server.workloads.model.traced.structure import trace

        try:
            if section := known_section(document):
                return trace(section, has_head(document))
        except Untraceable:
            if not config.known:
                raise
    if config.known:
        return look_up(config, has_head(document))
    model_type = repr(config.model_type[:40])
    if may_trace:
        raise WorkloadError(
            f"neither gemmtune nor the installed Transformers knows the model type {model_type}, "
            "and a checkpoint's own code is never run: upgrade transformers, or list its shapes"
        )
    raise WorkloadError(f"the model type {model_type} is not known: try gemmtune[models]")


def _assumptions(
    document: Mapping[str, Any], structure: Structure, types: ModelTypes, options: Options
) -> Iterator[str]:
    yield from structure.notes
    if structure.defaulted_sizes:
        sizes = ", ".join(f"{name} = {size}" for name, size in structure.defaulted_sizes.items())
        yield f"the model type's defaults stand in for what the file omits: {sizes}"
    if not types.own_dtype and not options.dtype:
        yield "the file names no dtype, so it is taken as bf16; see --dtype"
    if options.expert_parallel > 1 and not any(each.experts for each in structure.projections):
        yield "--ep changes nothing, since the model has no experts"
    if options.group_size and not parse_format(options.dtype or "bf16").default_group_size:
        yield "--group-size changes nothing without --dtype w4a16, w8a16 or w4a8"
    if {"vision_config", "audio_config", "thinker_config"} & document.keys():
        yield "only the language model is read, not its vision or audio encoder"
    if types.ignores_blocks:
        blocks = ", ".join(types.quantisation.blocks)
        yield f"no layer is known to be in {blocks:.80}, so all blocks are taken to be quantised"
    if settings := ", ".join(types.quantisation.unknown):
        yield f"loading would refuse these quantisation settings, which are not known: {settings}"

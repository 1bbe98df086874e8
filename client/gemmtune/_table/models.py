"""Describing a served model to the service."""

import re
from collections import Counter
from collections.abc import Mapping

from gemmtune._errors import InvalidOption
from gemmtune.protocol.limits import MAX_MODEL_GPUS, MAX_MODEL_LAYERS, fitted_text
from gemmtune.protocol.wire import encode_problem
from gemmtune.v1 import tuner_pb2 as pb
from gemmtune_kernels.problem.problem import Problem

_UP_TO_BLOCK = re.compile(r"^(.*?\.)??\d+\.")
_INDEX = re.compile(r"\.\d+(?=\.)")


def model_report(
    name: str, modules: Mapping[str, Problem], expert_ranks: int
) -> pb.ReportModelRequest:
    """`model.layers.0.mlp.down_proj` and its like in other blocks make one `mlp.down_proj`."""
    counts = Counter(
        (fitted_text(_INDEX.sub("", _UP_TO_BLOCK.sub("", path))), problem)
        for path, problem in modules.items()
        if not problem.empty
    )
    if not name.strip() or not 0 < len(counts) <= MAX_MODEL_LAYERS:
        raise InvalidOption(
            f"a model needs a name, and from 1 to {MAX_MODEL_LAYERS} kinds of layer: "
            f"{name[:40]!r} has {len(counts):,}"
        )
    if not 1 <= expert_ranks <= MAX_MODEL_GPUS:
        raise InvalidOption(
            f"expert_ranks must be from 1 to {MAX_MODEL_GPUS:,}, not {expert_ranks}"
        )
    layers = (
        pb.ModelLayer(
            name=layer,
            count=count,
            one_token=encode_problem(problem),
            expert_ranks=expert_ranks if problem.groups else 1,
        )
        for (layer, problem), count in counts.items()
    )
    return pb.ReportModelRequest(name=fitted_text(name), layers=layers)

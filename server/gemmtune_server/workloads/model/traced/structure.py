"""Name a step's products, and join those that a server runs as one."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import logging
from transformers.pytorch_utils import Conv1D

from gemmtune_kernels.checkpoints.gates import has_usual_forward
from gemmtune_kernels.checkpoints.module_names import without_wrappers
from gemmtune_kernels.values.layout import Activation
from gemmtune_server.workloads.model.head import has_head
from gemmtune_server.workloads.model.projection import Projection, Role, Split, Structure
from gemmtune_server.workloads.model.traced import building
from gemmtune_server.workloads.model.traced.experts import gate_of_experts
from gemmtune_server.workloads.model.traced.recording import TOKENS, Product, record_step
from gemmtune_server.workloads.model.traced.saved_names import saved_names
from gemmtune_server.workloads.model.traced.splits import parts_of, split_of
from gemmtune_server.workloads.workload import WorkloadError

_MERGED = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("query", "key", "value"): "qkv_proj",
    ("q_a_proj", "kv_a_proj_with_mqa"): "qkv_a_proj",
    ("in_proj_qkv", "in_proj_z"): "in_proj_qkvz",
    ("in_proj_b", "in_proj_a"): "in_proj_ba",
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("w1", "w3"): "gate_up_proj",
}
_IN_A_LAYER = re.compile(r"(.*?\.\d+\.)(.+)")
_ROUTER = re.compile(r"(?:^|\.)(?:gate|router|shared_expert_gate)(?:\.|$)")


def trace(section: Mapping[str, Any], with_head: bool | None) -> Structure:
    """`section` is one that `building.known_section` gave. `with_head` is of the whole model."""
    if with_head and has_head(section) is False:  # Its wrapper adds the head.
        section = {**section, "architectures": None}
    try:
        with _quietly():
            config = building.parse_config(section)
            model = building.build(config)
            products, failure = record_step(model)
            saved = saved_names(model, {product.weight for product in products})
    except WorkloadError:
        raise
    except Exception as error:  # Whatever a model's code raises at sizes that make no sense.
        raise building.Untraceable(
            f"Transformers cannot run this {section['model_type']!r} model ({_described(error)})"
        ) from None

    by_source: dict[tuple[object, str], list[Product]] = defaultdict(list)
    for product in products:
        if product.rows % TOKENS == 0:
            by_source[product.source, _path(product).rpartition(".")[0]].append(product)
        elif product.rows > 1:  # A single row is once for each sequence, not in each step.
            raise WorkloadError(
                f"in a {config.model_type!r} model, the rows of {_path(product)} are no multiple "
                "of the tokens: list its shapes"
            )
    notes = ["only the decoder is read, as a causal model"] if config.is_encoder_decoder else []
    if foreign := [name for name in config.architectures or () if name not in dir(transformers)]:
        notes.append(
            f"Transformers lacks {str(foreign[0])[:80]}, whose own code is never run, so these are "
            f"the layers of {type(model).__name__}"
        )
    if failure:
        notes.append(
            f"each module is taken to run once, since the whole fails ({_described(failure)})"
        )
    projections = [each for alike in by_source.values() for each in _merged(alike, model, saved)]
    if with_head is False:  # The class that stands in for the named one may have had one.
        projections = [each for each in projections if each.role is not Role.HEAD]
    return Structure(projections, building.defaulted_sizes(section, config), tuple(notes))


def _merged(products: list[Product], model: Any, saved: Mapping[str, str]) -> Iterator[Projection]:
    """Of products of the same activations, within one block."""
    by_leaf = {_path(each).rpartition(".")[2]: each for each in products}
    merges = {
        tuple(by_leaf[leaf] for leaf in leaves): name
        for leaves, name in _MERGED.items()
        if by_leaf.keys() >= set(leaves)
    }
    merges |= {(up.gate, up): "gate_up_proj" for up in products if up.gate not in (None, up)}
    alone = {each: _projection(each, model, saved[each.weight]) for each in products}
    for members, name in merges.items():
        projections = [alone[each] for each in members if each in alone]
        forms = {replace(each, name="", parts=()) for each in projections}
        if len(projections) == len(members) and len(forms) == 1:
            gated = members[-1].gate is members[0]
            for member in members:
                del alone[member]
            yield replace(
                projections[0],
                name=re.sub(r"[^.]+$", name, projections[0].name),
                parts=tuple(part for each in projections for part in each.parts),
                activation=members[-1].gating if gated else Activation.NONE,
                one_module=False,
            )
    yield from alone.values()


def _projection(product: Product, model: Any, saved_as: str) -> Projection:
    owner_name, _, parameter = product.weight.rpartition(".")
    owner, path = model.get_submodule(owner_name), without_wrappers(_path(product))
    layer, name = match.groups() if (match := _IN_A_LAYER.fullmatch(path)) else ("", path)
    unnumbered = re.sub(r"\.\d+\b", "", name)
    role = _role(product, owner, name, model)
    split = {Role.HEAD: Split.OUTPUTS, Role.ROUTER: Split.NOTHING}.get(role)
    plan = model.config.get_text_config().base_model_tp_plan or {}
    block = model.get_submodule(_path(product).rpartition(".")[0])
    bias = "bias" if parameter == "weight" else f"{parameter.removesuffix('_weight')}_bias"
    activation = Activation.GELU if product.gelu else Activation.NONE
    if product.experts and parameter == "gate_up_proj":
        activation = gate_of_experts(owner)
    elif product.gate is product:
        activation = product.gating
    return Projection(
        name,
        tuple(replace(part, saved_as=saved_as) for part in parts_of(name, product.n, block)),
        product.k,
        split or split_of(unnumbered, plan),
        bias=isinstance(getattr(owner, bias, None), Tensor),
        activation=activation,
        role=role,
        batch=product.batch,
        experts=product.experts,
        rows_per_token=product.rows // TOKENS,
        gathers_tokens=bool(product.experts) and parameter != "down_proj",
        one_module=True,
        is_linear=type(owner) is nn.Linear and product.caller is owner,
        own_forward=bool(product.experts) and not has_usual_forward(owner),
        tied=role is Role.HEAD and _is_embedding(owner.weight, model),
        layer=layer,
    )


def _role(product: Product, owner: nn.Module, name: str, model: Any) -> Role:
    if owner is model.get_output_embeddings() or name == "lm_head":
        return Role.HEAD
    if _ROUTER.search(name):
        return Role.ROUTER
    is_layer = product.experts or (isinstance(owner, nn.Linear | Conv1D) and product.batch == 1)
    precise = (*(model._keep_in_fp32_modules or ()), "indexer.weights_proj")
    is_precise = any(f".{each}." in f".{name}." for each in precise)
    return Role.ORDINARY if is_layer and not is_precise else Role.KEPT_PLAIN


def _is_embedding(weight: Tensor, model: nn.Module) -> bool:
    return any(each.weight is weight for each in model.modules() if isinstance(each, nn.Embedding))


def _path(product: Product) -> str:
    return product.weight.removesuffix(".weight")


def _described(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


@contextmanager
def _quietly() -> Iterator[None]:
    """Transformers gives advice on running the model, which nobody is doing."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)

"""What surrounds the grouped GEMMs of an expert layer: sorting tokens, and summing the results.

Both run on the caller's current stream and read nothing on the host, so a graph can capture them.
The `check_` functions are the opposite: they wait for the GPU, to name a bad value.
"""

import struct
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

from gemmtune_kernels.dispatch.memory_checks import address_of
from gemmtune_kernels.problem.problem import MAX_EXTENT, MAX_GROUPS
from gemmtune_kernels.runtime.arrays import ArrayView, framework_of, packed_copy, view_of
from gemmtune_kernels.runtime.auxiliary import AuxiliaryKernel
from gemmtune_kernels.runtime.functions import BoundLaunch, Geometry
from gemmtune_kernels.values.arguments import CHOICES_FORMAT, ChoicesParam
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import alignment_class
from gemmtune_kernels.values.plan import KernelSource
from gemmtune_kernels.values.rounding import ceil_div, round_up

NO_EXPERT = -1
"""As an id, a choice that is not used. In an expert map, an expert that lives elsewhere."""

_ROUTE_ARGS = struct.Struct(f"<{CHOICES_FORMAT}QQi4x")
_ROUTE, _ROUTE_FEW = (
    AuxiliaryKernel(KernelSource("ops/route.cu", symbol), f"{_ROUTE_ARGS.size}s")
    for symbol in ("route", "route_few")
)
_MOST_TO_COMPARE = 128
_MAX_ROUTE_THREADS = 1024
_MAX_ROUTE_BLOCKS = 64
"""Each block counts every choice, so more of them would only crowd L2."""

_SUM_ARGS = struct.Struct("<4Q2q4i")
_SUM_THREADS = 128
_WIDE_RUN = 8


@dataclass(frozen=True, eq=False)
class Routing:
    """The tokens' choices sorted by expert, as rows. Within an expert they keep their order."""

    offsets: Any
    """int32 [groups + 1]. The last is short of tokens × top_k by the choices that go elsewhere."""
    indices: Any
    """int32 [tokens × top_k]: each row's token."""
    positions: Any
    """int32 [tokens, top_k]: each choice's row, or −1 if its expert lives elsewhere."""
    choices: ChoicesParam
    inputs: tuple[Any, Any]
    """The arrays that `choices` points to, which may be copies."""


def route(topk_ids: Any, groups: int, *, expert_map: Any = None, pdl: bool = False) -> Routing:
    """Sort the choices, in one launch. The arguments are those of `unsorted`."""
    rows = unsorted(topk_ids, groups, expert_map=expert_map)
    offsets, indices = view_of(rows.offsets), view_of(rows.indices)
    stream = framework_of(topk_ids).stream(offsets.ordinal)
    bind_sort(rows.choices, offsets.address, indices.address, offsets.ordinal, stream, pdl)()
    return rows


def unsorted(topk_ids: Any, groups: int, *, expert_map: Any = None) -> Routing:
    """Check the choices, and allocate the arrays that a layer which is given them will fill in.

    Args:
        topk_ids: int32 or int64 [tokens, top_k]. An id that names no expert counts as elsewhere.
        groups: The experts on this GPU.
        expert_map: int32, giving each expert of the model its group here, or −1.
    """
    if not 1 <= groups <= MAX_GROUPS:
        raise InvalidProblem(f"a GPU can hold between 1 and {MAX_GROUPS} experts, not {groups}")
    framework, topk_ids = framework_of(topk_ids), _packed(topk_ids)
    ids = _checked("topk_ids", topk_ids, ("int32", "int64"), 2)
    tokens, top_k = ids.shape
    choices = tokens * top_k
    if choices > MAX_EXTENT:
        raise InvalidProblem(f"{choices:,} choices are more than the limit of {MAX_EXTENT:,} rows")
    map_address, experts = 0, groups
    if expert_map is not None:
        expert_map = _packed(expert_map)
        mapping = _checked("expert_map", expert_map, ("int32",), 1, ids.ordinal)
        map_address, experts = mapping.address, mapping.shape[0]

    shapes = ((groups + 1,), (choices,), (tokens, top_k))
    offsets, indices, positions = (framework.empty(each, "int32", ids.ordinal) for each in shapes)
    addresses = (ids.address, map_address, framework.view(positions).address)
    id_words = 2 if ids.dtype == "int64" else 1
    param = ChoicesParam(*addresses, id_words, experts, groups, top_k, choices)
    return Routing(offsets, indices, positions, param, (topk_ids, expert_map))


def bind_sort(
    choices: ChoicesParam, offsets: int, indices: int, ordinal: int, stream: int, pdl: bool
) -> BoundLaunch:
    """`offsets` and `indices` are addresses."""
    groups, total = choices.groups, choices.total
    kernel, threads = _ROUTE_FEW, round_up(total + groups + 1, 32)
    shared_bytes = 4 * threads
    if total > _MOST_TO_COMPARE or threads > _MAX_ROUTE_THREADS:
        kernel, threads = _ROUTE, min(round_up(max(groups, total), 32), _MAX_ROUTE_THREADS)
        shared_bytes = _route_shared_bytes(groups, threads)
    choices_per_block = threads * max(ceil_div(total, threads * _MAX_ROUTE_BLOCKS), 1)
    blocks = max(ceil_div(total, choices_per_block), 1)  # Even no tokens need their offsets.
    arguments = _ROUTE_ARGS.pack(*choices, offsets, indices, choices_per_block)
    return kernel.bind(ordinal, stream, Geometry(blocks, threads, shared_bytes), arguments, pdl=pdl)


def weighted_sum(
    rows: Any, routing: Routing, topk_weights: Any, out: Any, *, pdl: bool = False
) -> Any:
    """Sum each token's rows in fp32, in the order of its choices.

    Args:
        rows: [tokens × top_k, n], as `routing` sorted them, of the `row_element` for `out`.
        topk_weights: fp32, bf16 or fp16 [tokens, top_k].
        out: bf16 or fp16 [tokens, n].
        pdl: Start before the previous kernel ends. It must not be the one that wrote `routing`.
    """
    framework, topk_weights = framework_of(rows), _packed(topk_weights)
    target = _checked("out", out, HALF_ELEMENTS, 2)
    element = Element(target.dtype)
    source = _checked("rows", rows, (row_element(element),), 2, target.ordinal)
    ordinal, n = source.ordinal, source.shape[1]
    positions = _checked("positions", routing.positions, ("int32",), 2, ordinal)
    weights = _checked("topk_weights", topk_weights, (Element.FP32, *HALF_ELEMENTS), 2, ordinal)
    tokens, top_k = positions.shape
    _require_shape("rows", source, (tokens * top_k, n))
    _require_shape("topk_weights", weights, (tokens, top_k))
    _require_shape("out", target, (tokens, n))
    if tokens > 1 and abs(target.strides[0]) < n:
        raise InvalidProblem(f"the rows of out overlap: its strides are {list(target.strides)}")

    strides = (source.strides[0], target.strides[0])
    alignment = alignment_class(source.address, target.address, 2 * n, *(2 * s for s in strides))
    run = _WIDE_RUN if alignment == 2 * _WIDE_RUN else 1
    blocks_per_token = ceil_div(n, run * _SUM_THREADS)
    arguments = _SUM_ARGS.pack(
        source.address,
        positions.address,
        weights.address,
        target.address,
        *strides,
        list(Element).index(Element(weights.dtype)),
        top_k,
        n,
        blocks_per_token,
    )
    _sum_kernel(element, run).launch(
        ordinal,
        framework.stream(ordinal),
        tokens * blocks_per_token,
        _SUM_THREADS,
        arguments,
        pdl=pdl,
    )
    return out


def row_element(element: Element) -> Element:
    """The type of the experts' outputs. One may pass fp16's range before its weight shrinks it."""
    return Element.FP32 if element is Element.FP16 else element


@cache
def kernels(element: Element) -> tuple[AuxiliaryKernel, ...]:
    """All that `route` and `weighted_sum` may launch for tokens of this type."""
    return (_ROUTE, _ROUTE_FEW, *(_sum_kernel(element, run) for run in (1, _WIDE_RUN)))


def check_offsets(offsets: Any, groups: int, m: int) -> None:
    """Offsets start at zero, never decrease, and stay within the m rows."""
    view = _checked("offsets", _packed(offsets), ("int32", "int64"), 1)
    _require_shape("offsets", view, (groups + 1,))
    values = offsets.tolist()
    if values[0] != 0:
        raise InvalidProblem(f"offsets[0] is {values[0]}, not 0")
    for index, (earlier, offset) in enumerate(pairwise(values), 1):
        if offset < earlier:
            raise InvalidProblem(f"offsets[{index}] is {offset}, less than the {earlier} before it")
        if offset > m:
            raise InvalidProblem(f"offsets[{index}] is {offset}, past the {m} rows")


def check_indices(indices: Any, source_rows: int, offsets: Any = None) -> None:
    """Indices name rows of the source. Those past the last offset are not used."""
    used = indices if offsets is None else indices[: int(offsets[-1])]
    _require_range("indices", used, 0, source_rows, f"the {source_rows} rows to gather from")


def check_expert_ids(topk_ids: Any, groups: int, expert_map: Any = None) -> None:
    """Ids name experts, and the map names groups. Either may be `NO_EXPERT`."""
    experts = groups if expert_map is None else len(expert_map)
    _require_range("topk_ids", topk_ids, NO_EXPERT, experts, f"the {experts} experts")
    if expert_map is not None:
        _require_range("expert_map", expert_map, NO_EXPERT, groups, f"the {groups} experts here")


def _route_shared_bytes(groups: int, threads: int) -> int:
    return 4 * (32 + 2 * groups) + round_up(threads // 32 * groups, 4)


@cache
def _sum_kernel(element: Element, run: int) -> AuxiliaryKernel:
    number = list(Element).index
    defines = (
        ("ELEMENT", number(element)),
        ("ROW_ELEMENT", number(row_element(element))),
        ("RUN", run),
    )
    source = KernelSource("ops/weighted_sum.cu", "weighted_sum", defines)
    return AuxiliaryKernel(source, f"{_SUM_ARGS.size}s")


def _packed(array: Any) -> Any:
    view = view_of(array)
    return array if view.contiguous else packed_copy(array, view.dtype)


def _checked(
    name: str, array: Any, dtypes: tuple[str, ...], axes: int, ordinal: int | None = None
) -> ArrayView:
    view = view_of(array)
    address_of(name, array)
    if view.dtype not in dtypes:
        raise InvalidProblem(f"{name} must be {' or '.join(dtypes)}, not {view.dtype}")
    if len(view.shape) != axes:
        raise InvalidProblem(f"{name} must be {axes}-dimensional, not {list(view.shape)}")
    if view.strides[-1] != 1 and view.shape[-1] > 1 and 0 not in view.shape:
        raise InvalidProblem(f"the last axis of {name} must be contiguous")
    if ordinal not in (None, view.ordinal):
        raise InvalidProblem(f"{name} is on GPU {view.ordinal}, but the rest is on GPU {ordinal}")
    return view


def _require_shape(name: str, view: ArrayView, shape: tuple[int, ...]) -> None:
    if tuple(view.shape) != shape:
        raise InvalidProblem(f"{name} must have shape {list(shape)}, not {list(view.shape)}")


def _require_range(name: str, values: Any, lowest: int, end: int, meaning: str) -> None:
    outside = ((values < lowest) | (values >= end)).reshape(-1)
    if outside.any():
        index = outside.tolist().index(True)
        place = list(divmod(index, values.shape[1])) if values.ndim == 2 else [index]
        raise InvalidProblem(
            f"{name}{place} is {int(values.reshape(-1)[index])}, outside {meaning}"
        )

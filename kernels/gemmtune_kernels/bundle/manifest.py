"""A bundle's manifest: launch plans as JSON. `include/gemmtune/manifest.hpp` reads it."""

import json
import re
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

from gemmtune_kernels.bundle.entries import Entry
from gemmtune_kernels.problem.desc import GemmDesc
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime import nvrtc
from gemmtune_kernels.values.arguments import GEMM_ARGS, MatrixParam, Operands, pack_gemm_args
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.layout import GATE_INTERLEAVE, GateUp, Striding
from gemmtune_kernels.values.plan import KernelSource, LaunchPlan, TensorMap

FORMAT = "gemmtune-bundle"
VERSION = 2

_TYPE_NAMES = {"Q": "u64", "i": "i32", "f": "f32"}
_BLANK = Operands(m=0, a=MatrixParam(), b=MatrixParam(), d=MatrixParam(), alpha=0.0)


def cubin_name(source: KernelSource, image: bytes) -> str:
    return f"{source.symbol}-{len(image)}-{zlib.crc32(image):08x}.cubin"


def render(
    device: DeviceClass, entries: Sequence[Entry], images: Mapping[KernelSource, bytes]
) -> bytes:
    """The first line names the format and version, and holds the CRC-32 of all the others."""
    content = {
        "device": {
            "class": device.name,
            "arch": device.arch,
            "sm_count": device.sm_count,
            "has_pdl": device.has_pdl,
        },
        "compiler": f"NVRTC {nvrtc.version()}",
        "argument_fields": argument_fields(entries[0].plan),
        "problems": [
            _problem(list(layer), images)
            for _, layer in groupby(entries, key=lambda entry: entry.problem.key)
        ],
    }
    rest = json.dumps(content, indent=2).removeprefix("{\n").encode() + b"\n"
    first = json.dumps({"format": FORMAT, "version": VERSION, "crc32": zlib.crc32(rest)})
    return first.removesuffix("}").encode() + b",\n" + rest


def argument_fields(plan: LaunchPlan) -> list[dict[str, Any]]:
    """Where each value of a call goes, found by watching where Python's own packer puts it."""
    types, prefix = {}, "<"
    for code in re.findall(r"\d*\w", GEMM_ARGS.format):
        types[struct.calcsize(prefix)] = _TYPE_NAMES.get(code)
        prefix += code
    blank = pack_gemm_args(plan, _BLANK, 0)
    fields = []
    for name, marked in _marked_arguments(plan):
        offset = next(i for i, byte in enumerate(marked) if byte != blank[i])
        fields.append({"name": name, "offset": offset, "type": types[offset]})
    return sorted(fields, key=lambda field: field["offset"])


def _marked_arguments(plan: LaunchPlan) -> Iterator[tuple[str, bytes]]:
    """Each mark, be it 1 or a third, changes the first byte of its field."""

    def marked(**values: Any) -> bytes:
        return pack_gemm_args(plan, replace(_BLANK, **values), 0)

    for operand in "abcduv":
        param = getattr(_BLANK, operand)
        for member in param._fields:
            yield f"{operand}.{member}", marked(**{operand: param._replace(**{member: 1})})
    marks = {"m": 1, "bias": 1, "channel_scale": 1, "alpha": 1 / 3, "beta": 1 / 3}
    for name, mark in marks.items():
        yield name, marked(**{name: mark})
    yield "workspace", pack_gemm_args(plan, _BLANK, 1)
    yield "pdl", pack_gemm_args(plan, _BLANK, 0, pdl=True)


def _problem(layer: list[Entry], images: Mapping[KernelSource, bytes]) -> dict[str, Any]:
    problem = layer[0].problem
    desc = GemmDesc.of(problem)
    can_space_groups = problem.b_striding is Striding.BLOCKED and not problem.format.packed
    return {
        "key": problem.key,
        "matrices": {
            name: {**asdict(operand), "element_bits": operand.element.bits}
            for name, operand in (("a", desc.a), ("b", desc.b), ("d", desc.d))
        },
        "pointers": _pointers(problem),
        "needs_source_rows": problem.a_striding is Striding.INDEXED,
        "least_group_rows": problem.n if can_space_groups else None,
        "weight_packing": _weight_packing(problem),
        "kernels": [_kernel(entry, images[entry.plan.source]) for entry in layer],
    }


def _pointers(problem: Problem) -> list[str]:
    """Those that a call must give. It may give no others, but for the workspace."""
    scales = problem.format.scale_shapes(problem.weight, problem.m)
    grid = problem.format.weight_scales(problem.weight)
    needed = {
        "a.address": True,
        "b.address": True,
        "c.address": problem.reads_c,
        "d.address": True,
        "u.address": scales.tokens is not None,
        "v.address": bool(grid and not grid.in_data),
        "a.offsets": problem.groups > 0,
        "c.offsets": problem.groups > 0 and problem.reads_c,
        "d.offsets": problem.groups > 0,
        "a.indices": problem.a_striding is Striding.INDEXED,
        "bias": problem.bias,
        "channel_scale": problem.channel_scale,
    }
    return [name for name, is_needed in needed.items() if is_needed]


def _weight_packing(problem: Problem) -> dict[str, Any]:
    """What `b` must hold. It is plain unless the format has an order of its own."""
    weights = problem.format
    packing: dict[str, Any] = {"layout": "plain"}
    if weights.packed:
        packing["layout"] = weights.layout
        if weights.weight_type:
            packing["version"] = weights.weight_type.current_version
        packing["bytes"] = weights.matrix_bytes(problem.weight)
    if problem.group_size:
        packing["group_size"] = problem.group_size
    if problem.scaling:
        packing["scaling"] = problem.scaling
    if problem.gated:
        packing["gate_up"] = problem.gate_up
    if problem.weight.gate_up is GateUp.INTERLEAVED:
        packing["gate_interleave"] = GATE_INTERLEAVE
    return packing


def _tensor_map(form: TensorMap) -> dict[str, Any]:
    axes = [a._asdict() | {"last_of": a.last_of and a.last_of._asdict()} for a in form.axes]
    return asdict(form) | {"axes": axes}


def _kernel(entry: Entry, image: bytes) -> dict[str, Any]:
    plan = entry.plan
    replaced = entry.replaced and {
        "spec": entry.replaced.to_dict(),
        "time_us": entry.replaced_time_us,
        "cost_ratio": entry.cost_ratio,
    }
    return {
        "first_m": entry.m_range[0],
        "last_m": entry.m_range[-1],
        "chosen_at_m": entry.problem.m,
        "spec": entry.spec.to_dict(),
        "time_us": entry.time_us,
        "replaces": replaced,
        "cubin": {"file": cubin_name(plan.source, image), "crc32": zlib.crc32(image)},
        "symbol": plan.source.symbol,
        "grid": asdict(plan.grid),
        "threads": plan.threads,
        "cluster": plan.cluster,
        "shared_bytes": plan.shared_bytes,
        "workspace_bytes": entry.spec.workspace_bytes,
        "tensor_maps": [form and _tensor_map(form) for form in plan.tensor_maps],
        "arguments": pack_gemm_args(plan, _BLANK, 0).hex(),
    }

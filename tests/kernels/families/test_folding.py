"""A GEMM that quantises its tokens, or sorts its choices, gives the bits of the two launches."""

import random
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from gemmtune_kernels.backends.families import kernel_of
from gemmtune_kernels.backends.families.hopper_small import HopperSmall
from gemmtune_kernels.backends.families.kernel import Setting
from gemmtune_kernels.dispatch import routing
from gemmtune_kernels.dispatch.quantiser import Quantiser
from gemmtune_kernels.formats.weight import ActivationScheme
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.arguments import ScaleParam
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.layout import MatrixLayout, Order, Scaling
from tests.emulator.libraries import CuPy, Emulated
from tests.kernels.families.machines import Emulator
from tests.kernels.families.sweep import runs_on

SCHEMES = {
    "block": ActivationScheme(Element.E4M3, Scaling.BLOCK),
    "block, powers of two": ActivationScheme(Element.E4M3, Scaling.BLOCK, power_of_two=True),
    "token": ActivationScheme(Element.E4M3, Scaling.CHANNEL),
    "static": ActivationScheme(Element.E4M3, Scaling.CHANNEL, static=True),
}


@pytest.fixture
def library(machine, monkeypatch):
    return Emulated(monkeypatch) if isinstance(machine, Emulator) else CuPy()


def specs_of(machine, problem, is_able):
    """A few kernels, with rings so shallow that they take several laps."""
    rng, specs = random.Random(str(problem)), []
    for kernel in HopperSmall.variants():
        if not runs_on(kernel, machine.device):
            pytest.skip("needs an sm_90 GPU")
        if any(kernel.objections(problem, machine.device)):
            continue
        if settings := list(kernel.settings(problem, machine.device)):
            split_k, stages = rng.choice(settings)
            specs.append(kernel.spec(Setting(split_k, min(stages, 4 * kernel.teams))))
    able = [s for s in specs if is_able(kernel_of(s).plan(s, problem, machine.device))]
    return rng.sample(able, 2 if isinstance(machine, Emulator) else min(len(able), 6))


def output_bits(machine, trial, spec, operands, pdl=False):
    trial.d.poison()
    machine.launcher(spec, trial.problem, pdl=pdl)(operands)
    assert trial.d.trespass() is None
    return machine.memory.to_host(trial.d.matrix()).copy()


def quantised_and_raw(machine, operands, rows, problem, scheme):
    """The operands with tokens from the quantiser's launch, those with its input, and arrays."""
    rng = np.random.default_rng(rows)
    values = rng.normal(size=(rows, problem.k + 8)) * 2.0 ** rng.integers(-6, 2, (rows, 1))
    values[:, 128:256], values[:, problem.k :] = 0, np.nan
    halves = values.astype(bfloat16 if problem.out_dtype == "bf16" else np.float16)
    x, static = machine.put(halves.view(np.uint16)), machine.put(np.float32([0.004]))
    layout = MatrixLayout(problem.out_dtype, Order.ROW, rows, problem.k, ld=problem.k + 8)
    quantiser = Quantiser(layout, scheme, 0)
    scratch = machine.put(np.zeros(quantiser.scratch_bytes, np.uint8))
    x_at, codes_at, static_at = map(machine.memory.address, (x, scratch, static))
    scales, static_at = quantiser.scales_in(codes_at), static_at * scheme.static
    quantiser.bind(x_at, codes_at, scales.address, static_at, 0, False)()
    quantised = replace(operands, a=operands.a._replace(address=codes_at), u=scales)
    raw = replace(
        operands,
        a=operands.a._replace(address=x_at, stride=layout.stride),
        u=ScaleParam(static_at),
        quantising=quantiser.as_argument,
    )
    return quantised, raw, (x, static, scratch)


@pytest.mark.parametrize(
    ("scheme", "m", "fields"),
    [
        ("block", 1, {}),
        ("block", 13, {"activation": "gated_silu", "out_dtype": "fp16"}),
        ("block, powers of two", 19, {"bias": True}),
        ("block", 40, {"groups": 5, "a_striding": "indexed"}),
        ("token", 3, {"bias": True}),
        ("token", 21, {"groups": 4}),
        ("static", 6, {}),
    ],
    ids=str,
)
def test_quantising_in_the_gemm_gives_the_same_bits(machine, library, scheme, m, fields):
    scheme = SCHEMES[scheme]
    problem = Problem(m, 144, 5200, "fp8", scaling=scheme.scaling, **fields)
    trial = machine.trial(problem)
    operands = trial.operands()
    rows = operands.a.rows or m
    quantised, raw, _arrays = quantised_and_raw(machine, operands, rows, problem, scheme)
    for spec in specs_of(machine, problem, lambda plan: plan.quantises_rows):
        expected = output_bits(machine, trial, spec, quantised)
        assert len(np.unique(expected)) > 50
        for pdl in (False, True):
            found = output_bits(machine, trial, spec, raw, pdl)
            np.testing.assert_array_equal(found, expected, err_msg=str(spec))


def choices(name):
    """Ids, the number of groups, and the expert map."""
    rng = np.random.default_rng(0)
    expert_map = np.array([-1, 30, 2, 2**31 - 1, 0, 7], np.int32)
    return {
        "one token": (rng.permutation(40)[None, :8], 40, None),
        "the most": (rng.integers(130, size=(16, 8), dtype=np.int32), 130, None),
        "several tiles to an expert": (rng.choice([0, 3, 3, 69], (23, 3)), 70, None),
        "some elsewhere": (rng.integers(-1, 8, (7, 4), dtype=np.int32), 31, expert_map),
        "all elsewhere": (np.full((2, 2), 2**32), 4, None),
    }[name]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *(
            (name, {"dtype": "w4a16", "a_striding": "indexed", "activation": "gated_silu"})
            for name in ("one token", "the most", "several tiles to an expert", "all elsewhere")
        ),
        ("some elsewhere", {"dtype": "fp8", "a_striding": "indexed"}),
        ("some elsewhere", {"dtype": "int8", "a_striding": "indexed", "b_striding": "table"}),
        ("several tiles to an expert", {"dtype": "bf16", "bias": True}),
    ],
    ids=str,
)
def test_sorting_in_the_gemm_gives_the_same_rows_and_bits(machine, library, name, fields):
    ids, groups, expert_map = choices(name)
    problem = Problem(ids.size, 144, 512, groups=groups, **fields)
    trial = machine.trial(problem, top_k=ids.shape[1])
    ids, expert_map = library.put(ids), None if expert_map is None else library.put(expert_map)

    def with_routing(rows):
        given, at = trial.operands(), machine.memory.address
        offsets, indices = at(rows.offsets), at(rows.indices) if given.a.indices else 0
        a, d = given.a._replace(offsets=offsets, indices=indices), given.d._replace(offsets=offsets)
        return replace(given, a=a, d=d)

    routed = routing.route(ids, groups, expert_map=expert_map)
    for spec in specs_of(machine, problem, lambda plan: plan.can_sort):
        expected = output_bits(machine, trial, spec, with_routing(routed))
        rows = routing.unsorted(ids, groups, expert_map=expert_map)
        rows.offsets.fill(-7), rows.indices.fill(-7), rows.positions.fill(-7)
        assert rows.choices.are_few

        behind_a_sort = replace(
            with_routing(rows), choices=rows.choices._replace(positions=0), routing_is_settled=True
        )
        np.testing.assert_array_equal(output_bits(machine, trial, spec, behind_a_sort, True), expected)
        assert (library.get(rows.offsets) == -7).all()

        sorting = replace(with_routing(rows), choices=rows.choices)
        np.testing.assert_array_equal(output_bits(machine, trial, spec, sorting), expected)
        np.testing.assert_array_equal(library.get(rows.offsets), library.get(routed.offsets))
        np.testing.assert_array_equal(library.get(rows.positions), library.get(routed.positions))

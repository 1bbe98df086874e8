"""A GEMM that sorts a router's choices itself gives the rows and bits of the two launches."""

import random
from dataclasses import replace

import numpy as np
import pytest

from gemmtune_kernels.backends.families.hopper_small import HopperSmall
from gemmtune_kernels.dispatch import routing
from gemmtune_kernels.problem.problem import Problem
from tests.emulator.libraries import CuPy, Emulated
from tests.kernels.families.machines import Emulator


@pytest.fixture
def library(machine, monkeypatch):
    return Emulated(monkeypatch) if isinstance(machine, Emulator) else CuPy()


def sorting_specs(machine, problem):
    """A few of those that can sort. The emulator compiles slowly, and takes fewer."""
    if not machine.device.has_wgmma:
        pytest.skip("needs an sm_90 GPU")
    specs = [
        kernel.spec(setting)
        for kernel in HopperSmall.variants()
        if kernel.can_sort(problem) and not any(kernel.objections(problem, machine.device))
        for setting in kernel.settings(problem, machine.device)
    ]
    return random.Random(str(problem)).sample(specs, 2 if isinstance(machine, Emulator) else 6)


def output_bits(machine, trial, spec, operands, pdl=False):
    trial.d.poison()
    machine.launcher(spec, trial.problem, pdl=pdl)(operands)
    assert trial.d.trespass() is None
    return machine.memory.to_host(trial.d.matrix()).copy()


def choices(name):
    """Ids, the number of groups, and the expert map."""
    rng = np.random.default_rng(0)
    expert_map = np.array([-1, 30, 2, 2**31 - 1, 0, 7], np.int32)
    return {
        "one token": (rng.permutation(40)[None, :8], 40, None),
        "the most": (rng.integers(130, size=(4, 8), dtype=np.int32), 130, None),
        "several tiles to an expert": (rng.choice([0, 3, 3, 3, 4], (10, 3)), 5, None),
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
    for spec in sorting_specs(machine, problem):
        expected = output_bits(machine, trial, spec, with_routing(routed))
        rows = routing.unsorted(ids, groups, expert_map=expert_map)
        rows.offsets.fill(-7), rows.indices.fill(-7), rows.positions.fill(-7)
        assert rows.choices.are_few

        behind_a_sort = replace(
            with_routing(rows), choices=rows.choices._replace(positions=0), routing_is_settled=True
        )
        np.testing.assert_array_equal(
            output_bits(machine, trial, spec, behind_a_sort, True), expected
        )
        assert (library.get(rows.offsets) == -7).all()

        sorting = replace(with_routing(rows), choices=rows.choices)
        np.testing.assert_array_equal(output_bits(machine, trial, spec, sorting), expected)
        np.testing.assert_array_equal(library.get(rows.offsets), library.get(routed.offsets))
        np.testing.assert_array_equal(library.get(rows.positions), library.get(routed.positions))

"""`ops/route.cu` on the emulator, with ids and an expert map that hold anything."""

import numpy as np

from gemmtune_kernels.dispatch.routing import _ROUTE_ARGS
from gemmtune_kernels.values.arguments import ChoicesParam
from gemmtune_kernels.values.plan import KernelSource
from tests.emulator import guarded, launch


def test_only_an_id_that_leads_to_a_group_gets_a_row():
    expert_map = guarded(np.array([1, 0, 2, -(2**31), 2**31 - 1], np.int32))
    ids = guarded(np.array([2**32, 0, 2**32 + 1, 1 - 2**32, -(2**63), 1, 2, 3, 4, 5, -1], np.int64))
    offsets, indices, positions = (guarded(np.zeros(n, np.int32)) for n in (3, len(ids), len(ids)))
    addresses = (array.ctypes.data for array in (ids, expert_map, positions))
    choices = ChoicesParam(*addresses, 2, len(expert_map), 2, 1, len(ids))
    arguments = _ROUTE_ARGS.pack(*choices, offsets.ctypes.data, indices.ctypes.data, 32)
    launch(KernelSource("ops/route.cu", "route"), 1, 32, arguments, shared_bytes=256)
    assert offsets.tolist() == [0, 1, 2]
    assert indices[:2].tolist() == [5, 1]
    assert positions.tolist() == [-1, 1, -1, -1, -1, 0, -1, -1, -1, -1, -1]

import numpy as np
import pytest
from ml_dtypes import bfloat16

from gemmtune_kernels.dispatch.routing import (
    check_expert_ids,
    check_indices,
    check_offsets,
    route,
    weighted_sum,
)
from gemmtune_kernels.values.errors import InvalidProblem
from tests.emulator.libraries import emulator_only


def random_ids(tokens, top_k, experts, dtype=np.int32):
    return np.random.default_rng(0).integers(0, experts, (tokens, top_k)).astype(dtype)


def assert_sorted(library, routing, choices, groups):
    """`choices` holds each one's group, or -1."""
    order = np.argsort(choices, axis=None, kind="stable")[(choices < 0).sum() :]
    positions = np.full(choices.size, -1)
    positions[order] = np.arange(len(order))
    indices = np.pad(order // choices.shape[1], (0, choices.size - len(order)))
    offsets = np.cumsum([0, *np.bincount(choices[choices >= 0], minlength=groups)])
    np.testing.assert_array_equal(library.get(routing.offsets), offsets)
    np.testing.assert_array_equal(library.get(routing.indices), indices)
    np.testing.assert_array_equal(library.get(routing.positions).ravel(), positions)


ROUTINGS = {
    "no tokens": (random_ids(0, 8, 4), 4),
    "one token": (random_ids(1, 8, 128, np.int64), 128),
    "the most that count as few": (random_ids(16, 8, 5), 5),
    "few, in no whole quad": (random_ids(7, 3, 890), 890),
    "few, of too many experts": (random_ids(2, 8, 1024), 1024),
    "one expert": (np.zeros((70, 1), np.int32), 1),
    "all to one expert": (np.full((300, 4), 5, np.int32), 8),
    "empty first and last experts": (random_ids(33, 3, 5) + 1, 7),
    "one row each": (np.arange(512, dtype=np.int64)[::-1].reshape(64, 8), 512),
    "most experts": (random_ids(1100, 8, 1024, np.int64), 1024),
}


@pytest.mark.parametrize(("ids", "groups"), ROUTINGS.values(), ids=ROUTINGS)
def test_route_is_a_stable_sort(library, ids, groups):
    assert_sorted(library, route(library.put(ids), groups, pdl=True), ids, groups)


def test_a_block_may_place_several_rounds(library, monkeypatch):
    monkeypatch.setattr("gemmtune_kernels.dispatch.routing._MAX_ROUTE_BLOCKS", 2)
    ids = random_ids(900, 6, 3)
    assert_sorted(library, route(library.put(ids), 3), ids, 3)


@pytest.mark.parametrize("tokens", [11, 400])
def test_experts_elsewhere_and_unknown_ids_get_no_row(library, tokens):
    expert_map = np.array([-1, 2, -1, 0, 1, -1], np.int32)
    ids = random_ids(tokens, 5, 8) - 1
    routing = route(library.put(ids)[:, :3], 3, expert_map=library.put(expert_map))
    assert_sorted(library, routing, np.append(expert_map, -1)[ids[:, :3]], 3)


@pytest.mark.parametrize(
    ("tokens", "top_k", "n", "dtype", "weight_dtype"),
    [
        (5, 8, 1032, bfloat16, np.float32),
        (3, 10, 131, bfloat16, bfloat16),
        (4, 2, 64, np.float16, np.float16),
        (0, 2, 64, bfloat16, np.float32),
    ],
)
def test_weighted_sum_skips_experts_elsewhere(library, tokens, top_k, n, dtype, weight_dtype):
    random = np.random.default_rng(0)
    ids = random_ids(tokens, top_k, 5) - 1
    routing = route(library.put(ids), 4)
    positions = library.get(routing.positions)
    # Small multiples of 1/8, whose sums are exact.
    rows = random.integers(-64, 64, (ids.size, n)) / 8
    weights = random.integers(0, 16, ids.shape) / 8
    expected = (rows[positions] * (weights * (ids >= 0))[..., None]).sum(1)
    rows[(ids >= 0).sum() :] = weights[ids < 0] = np.nan

    rows = library.put(rows.astype(np.float32 if dtype is np.float16 else dtype))
    weights, out = (
        library.put(weights.astype(weight_dtype)),
        library.put(expected.astype(dtype) * dtype(0)),
    )
    found = library.get(weighted_sum(rows, routing, weights, out, pdl=True))
    np.testing.assert_array_equal(found.astype(float), expected.astype(dtype).astype(float))


def test_the_sum_follows_the_order_of_the_choices_into_a_view(library):
    routing = route(library.put(np.array([[0, 1, 2], [0, 2, 1]], np.int32)), 3)
    rows = np.repeat([2.0**30, 2.0**30, -(2.0**30), -(2.0**30), 1, 1], 8).reshape(6, 8)
    rows, weights = library.put(rows.astype(bfloat16)), library.put(np.ones((2, 3), np.float32))
    out = library.put(np.full((2, 10), 7, bfloat16))
    weighted_sum(rows, routing, weights, out=out[:, 1:9])
    assert library.get(out).tolist() == [[7, *[1] * 8, 7], [7, *[0] * 8, 7]]


@pytest.mark.gpu
def test_a_captured_graph_follows_new_ids():
    import cupy

    ids = cupy.asarray(random_ids(16, 8, 32))
    route(ids, 32)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        routing = route(ids, 32, pdl=True)
        graph = stream.end_capture()
        ids.fill(3)
        graph.launch(stream)
        assert routing.offsets.tolist() == [0] * 4 + [128] * 29


def test_the_checks_name_the_first_bad_value(library):
    def put(values):
        return library.put(np.array(values, np.int32))

    check_offsets(put([0, 0, 3]), 2, 4)
    check_indices(put([2, 2, 99]), 3, put([0, 2]))
    check_expert_ids(put([[0, -1, 2]]), 1, put([-1, 0, -1]))
    for message, check, *arguments in (
        (r"offsets\[0\] is 1, not 0", check_offsets, put([1, 2]), 1, 4),
        (r"offsets\[2\] is 1, less than the 3", check_offsets, put([0, 3, 1]), 2, 4),
        (r"offsets\[1\] is 5, past the 4 rows", check_offsets, put([0, 5]), 1, 4),
        (r"must have shape \[3\], not \[2\]", check_offsets, put([0, 4]), 2, 4),
        (r"indices\[1\] is 3, outside the 3 rows", check_indices, put([0, 3, -1]), 3),
        (r"topk_ids\[1, 0\] is 4", check_expert_ids, put([[0, 1], [4, 2]]), 4),
        (r"expert_map\[1\] is 2", check_expert_ids, put([[0]]), 2, put([0, 2])),
    ):
        with pytest.raises(InvalidProblem, match=message):
            check(*arguments)


@emulator_only
def test_refusals_name_the_cause(library):
    ids = random_ids(2, 2, 4)
    routing, rows = route(ids, 4), np.zeros((4, 8), bfloat16)
    out = np.zeros((2, 8), bfloat16)
    for message, operation, *arguments in (
        ("between 1 and 1024 experts, not 1025", route, ids, 1025),
        ("topk_ids must be int32 or int64, not fp32", route, ids.astype(np.float32), 4),
        ("topk_ids must be 2-dimensional", route, ids[0], 4),
        (r"rows must have shape \[4, 8\]", weighted_sum, rows[:3], routing, rows[:2, :2], out),
        (r"topk_weights must have shape \[2, 2\]", weighted_sum, rows, routing, rows, out),
        ("last axis of rows", weighted_sum, rows[:, ::2], routing, rows[:2, :2], out),
    ):
        with pytest.raises(InvalidProblem, match=message):
            operation(*arguments)

from itertools import accumulate, pairwise

import pytest

import gemmtune
from gemmtune import InvalidProblem
from tests.client.gates import GATES
from tests.client.tensors import (
    OWN,
    assert_close,
    exact,
    fp8,
    frozen_client,
    int4,
    interleaved,
    on_host,
    product,
    random,
    silu_gate,
    torch,
    weights,
)

N, K = 128, 256
on_gpu = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def client(device):
    return frozen_client()


def int32(values):
    return torch.tensor(list(values), dtype=torch.int32)


def offsets_of(counts):
    return int32(accumulate(counts, initial=0))


def grouped_product(x, matrices, offsets):
    spans = pairwise(offsets.tolist())
    return torch.cat([product(x[a:b], w) for (a, b), w in zip(spans, matrices, strict=True)])


@pytest.mark.parametrize(
    "counts",
    [[0, 0, 0, 0], [0, 0, 300, 0], [0, 5, 11, 0], [1] * 8, [e % 3 for e in range(512)]],
    ids=["no tokens", "all to one", "first and last empty", "one row each", "512 experts"],
)
def test_routings(client, counts):
    x, w, offsets = random(sum(counts), K), weights(len(counts), N, K), offsets_of(counts)
    w[int32(counts) == 0] = torch.nan
    assert_close(client.grouped_linear(x, w, offsets, check=True), grouped_product(x, w, offsets))


def test_repeated_indices_and_a_bias_for_each_expert(client):
    x, w, bias, counts = random(5, K), weights(3, N, K), random(3, N), [4, 0, 8]
    indices, offsets = int32([4, 4, 0, 4, 1, 1, 1, 1, 3, 0, 4, 2]), offsets_of(counts)
    y = client.grouped_linear(x, w, offsets, indices=indices, bias=bias, check=True)
    biases = bias.repeat_interleave(int32(counts), dim=0)
    assert_close(y, grouped_product(x[indices], w, offsets) + biases)


def test_rows_past_the_last_offset_are_not_written(client):
    x, w, offsets, out = random(16, K), weights(4, N, K), offsets_of([3, 0, 2, 4]), random(16, N)
    rest = out[9:].clone()
    client.grouped_linear(x, w, offsets, out=out)
    assert_close(out[:9], grouped_product(x, w, offsets))
    assert torch.equal(out[9:], rest)


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "misaligned"])
def test_a_table_of_weights_with_their_own_strides(client, start):
    matrices = [weights(N, K + extra)[:, start : start + K] for extra in (8, 64, 16)]
    x, offsets = random(20, K), offsets_of([7, 1, 12])
    y = client.grouped_linear(x, gemmtune.WeightTable(matrices), offsets)
    assert_close(y, grouped_product(x, matrices, offsets))


@pytest.mark.parametrize(("quantise", "tolerance"), [(int4, 2**-6), (fp8, 2**-3)])
def test_a_table_of_quantised_weights(client, quantise, tolerance):
    matrices = [quantise(weights(N, K) * size) for size in (1, 0.125, 0.5)]
    x, offsets = random(20, K), offsets_of([7, 1, 12])
    y = client.grouped_linear(x, gemmtune.WeightTable(matrices), offsets)
    assert_close(y, grouped_product(x, matrices, offsets), tolerance)


def test_unlike_experts_are_refused(fake_gpu):
    w = weights(N, K)
    with pytest.raises(InvalidProblem, match="expert 1 differs"):
        gemmtune.WeightTable([int4(w), int4(w, group_size=64)])


@pytest.mark.parametrize(
    ("view", "in_place"),
    [
        (lambda w: w[:, :N, :K], True),
        (lambda w: w[:, N:, K:], True),
        (lambda w: w[::2, 1 : N + 1, :K], True),
        (lambda w: w[:1, :N, :K].expand(4, N, K), False),
        (lambda w: w[:, :K, :N].mT, False),
    ],
    ids=["first half", "second half", "every other", "broadcast", "transposed"],
)
def test_a_stack_may_be_a_strided_view(client, device, request, view, in_place):
    w = view(weights(4, 2 * N, 2 * K))
    x, offsets = random(20, K), offsets_of([20 // len(w)] * len(w))
    for y in (client.grouped_linear(x, w, offsets), client.prepare(w)(x, offsets=offsets)):
        assert_close(y, grouped_product(x, w, offsets))
    if device == "cpu":
        launches = request.getfixturevalue("fake_gpu").launches
        assert {launch.operands.b.address == w.data_ptr() for launch in launches} == {in_place}


def test_unused_rows_do_not_spoil_an_fp8_scale(client):
    x, w, offsets = random(16, K), fp8(weights(2, N, K), scaling="tensor"), offsets_of([3, 6])
    x[9:] = 1e30
    y = client.grouped_linear(x, w, offsets)
    assert_close(y[:9], grouped_product(x, exact(w), offsets), 2**-3)


def test_the_checking_mode_takes_what_the_fast_path_takes(client):
    x, w, offsets = random(16, K), weights(4, N, K), torch.arange(0, 18, 2)[::2]
    y = client.grouped_linear(x, w, offsets, check=True)
    assert_close(y, grouped_product(x, w, offsets))


@on_gpu
def test_a_cupy_graph_keeps_its_temporaries(client):
    cupy = pytest.importorskip("cupy")
    layer, x, routing = Layer(), random(19, K), choices(19)
    arrays = [cupy.from_dlpack(tensor) for tensor in (x, layer.gate_up.data, layer.down, *routing)]
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        client.expert_feed_forward(*arrays, layout="interleaved")
        stream.begin_capture()
        y = client.expert_feed_forward(*arrays, layout="interleaved")
        graph = stream.end_capture()
        newcomers = [cupy.zeros(512, "uint8") for _ in range(256)]  # These take what is free.
        graph.launch(stream)
        stream.synchronize()
    assert not any(array.get().any() for array in newcomers)
    assert_close(torch.from_dlpack(y.view("int16")).view(x.dtype), layer.expected(x, *routing))


@on_gpu
@pytest.mark.parametrize(
    "family",
    ["portable", *(pytest.param(name, marks=pytest.mark.hopper) for name in OWN[:2])],
)
def test_stacked_weights_of_more_than_2_to_the_31_elements(device, family):
    client = frozen_client(family)
    w = torch.empty(130, 4096, 4096, dtype=torch.bfloat16)
    w[0], w[-1] = weights(4096, 4096), weights(4096, 4096)
    x = random(8, 4096)
    y = client.grouped_linear(x, w, offsets_of([3] + [0] * 128 + [5]))
    assert_close(y, torch.cat([product(x[:3], w[0]), product(x[3:], w[-1])]))


@on_gpu
@pytest.mark.parametrize(
    "family",
    ["portable", *(pytest.param(name, marks=pytest.mark.hopper) for name in OWN[:2])],
)
@pytest.mark.parametrize("quantise", [lambda w: w, int4, fp8], ids=["bf16", "w4a16", "fp8"])
def test_bad_offsets_and_indices_stay_within_the_arrays(device, family, quantise):
    client, x, w = frozen_client(family), random(40, K), quantise(weights(4, N, K))
    frame = torch.full((3, 40, N), 7.0, dtype=torch.bfloat16)
    wild = int32([2**31 - 1, -(2**31), -1, 40, 10**9] * 8)
    for offsets in (
        [0, 9, 41, 2**31 - 1, 2**31 - 1],
        [-(10**9), 5, -3, 80, 20],
        [40, 0, 40, 0, 40],
    ):
        for indices in (None, wild):
            client.grouped_linear(x, w, int32(offsets), indices=indices, out=frame[1])
    assert (frame[::2] == 7).all()


@pytest.mark.parametrize(
    ("offsets", "indices", "message"),
    [
        ([0, 5, 3], None, r"offsets\[2\] is 3"),
        ([0, 2, 9], None, r"offsets\[2\] is 9, past the 8 rows"),
        ([0, 1, 3], [0, 8, 2], r"indices\[1\] is 8"),
        ([0, 8], None, "offsets must"),
    ],
)
def test_the_checking_mode_names_a_bad_value(client, offsets, indices, message):
    with pytest.raises(InvalidProblem, match=message):
        client.grouped_linear(
            random(8, K),
            weights(2, N, K),
            int32(offsets),
            indices=indices and int32(indices),
            check=True,
        )
    assert not client.stats().calls


class Layer:
    """Eight experts, of which this GPU holds those in `local`."""

    def __init__(self, quantise=lambda w: w, local=range(8)):
        self.gate, self.up, self.down = (
            quantise(weights(len(local), *shape)) for shape in ((N, K), (N, K), (K, N))
        )
        self.gate_up = interleaved(self.gate, self.up)
        self.local = list(local)

    def expected(self, x, ids, shares):
        y = torch.zeros(x.shape, dtype=torch.float64)
        stacks = map(exact, (self.gate, self.up, self.down))
        for expert, gate, up, down in zip(self.local, *stacks, strict=True):
            share = (shares * (ids == expert)).sum(dim=1, keepdim=True)
            y += share * product(silu_gate(x, gate, up), down)
        return y


def choices(tokens):
    shares, ids = torch.randn(tokens, 8).softmax(dim=1).topk(2)
    return ids, shares


@pytest.mark.parametrize(
    ("quantise", "tolerance"),
    [(lambda w: w, 2**-7), (int4, 2**-6), (fp8, 2**-3)],
    ids=["bf16", "w4a16", "fp8"],
)
def test_the_feed_forward(client, quantise, tolerance):
    layer, x, routing = Layer(quantise), random(19, K), choices(19)
    y = client.expert_feed_forward(x, layer.gate_up, layer.down, *routing, check=True)
    assert_close(y, layer.expected(x, *routing), tolerance)
    again = client.expert_feed_forward(x, layer.gate_up, layer.down, *routing, pdl=True)
    assert torch.equal(y, again)


@pytest.mark.parametrize(
    ("quantise", "tolerance"),
    [(lambda w: w, 2**-7), (int4, 2**-6), (fp8, 2**-3)],
    ids=["bf16", "w4a16", "fp8"],
)
def test_prepared_experts_take_gate_and_up_as_servers_hold_them(client, quantise, tolerance):
    layer, x, routing = Layer(), random(19, K), choices(19)
    gate_up, down = quantise(torch.cat([layer.gate, layer.up], dim=1)), quantise(layer.down)
    (layer.gate, layer.up), layer.down = exact(gate_up).chunk(2, dim=1), down
    with pytest.raises(InvalidProblem, match="layout= for experts"):
        client.prepare_experts(gate_up, down)
    experts = client.prepare_experts(gate_up, down, layout="concatenated")
    y = experts(x, *routing)
    assert_close(y, layer.expected(x, *routing), tolerance)
    assert torch.equal(experts(x, *routing, out=x), y)


def test_an_fp16_output_may_overflow_before_its_routing_weight_shrinks_it(client):
    x = torch.ones(3, K, dtype=torch.half)
    gate_up = torch.full((2, 2 * N, K), 16 / K, dtype=torch.half)  # Inner values of 256.
    down = torch.full((2, K, N), 4.0, dtype=torch.half)  # Outputs of 131,072.
    ids, shares = int32([0, 1]).expand(3, 2), torch.full((3, 2), 1 / 64)
    y = client.expert_feed_forward(x, gate_up, down, ids, shares, layout="concatenated")
    assert (y.dtype, y.unique().tolist()) == (torch.half, [4096])


def test_an_expert_that_lives_elsewhere_adds_zero(client):
    layer, x, routing = Layer(local=[6, 1, 3]), random(19, K), choices(19)
    expert_map = int32([-1, 1, -1, 2, -1, -1, 0, -1])
    y = client.expert_feed_forward(x, layer.gate_up, layer.down, *routing, expert_map=expert_map)
    assert_close(y, layer.expected(x, *routing))


def test_an_idle_rank_launches_nothing(client):
    layer = Layer()
    y = client.expert_feed_forward(random(0, K), layer.gate_up, layer.down, *choices(0))
    assert y.shape == (0, K)
    assert not client.stats().calls


def test_bad_feed_forwards_are_named(client):
    layer, x, (ids, shares) = Layer(), random(4, K), choices(4)
    with pytest.raises(InvalidProblem, match=r"topk_ids must be \[4, top_k\]"):
        client.expert_feed_forward(x, layer.gate_up, layer.down, ids[:3], shares[:3])
    with pytest.raises(InvalidProblem, match="gate_up must be"):
        client.expert_feed_forward(x, layer.gate, layer.down, ids, shares)
    with pytest.raises(InvalidProblem, match="out overlaps down"):
        out = layer.down.view(-1, K)[:4]
        client.expert_feed_forward(x, layer.gate_up, layer.down, ids, shares, out=out)
    ids[2, 1] = 8
    with pytest.raises(InvalidProblem, match=r"topk_ids\[2, 1\] is 8"):
        client.expert_feed_forward(x, layer.gate_up, layer.down, ids, shares, check=True)


@on_gpu
def test_one_graph_stays_right_when_the_routing_changes(client):
    layer, x, (ids, shares) = Layer(), random(19, K), choices(19)
    client.expert_feed_forward(x, layer.gate_up, layer.down, ids, shares)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = client.expert_feed_forward(x, layer.gate_up, layer.down, ids, shares)
    for new_ids in (choices(19)[0], torch.tensor([7, 0]).expand(19, 2)):
        ids.copy_(new_ids)
        graph.replay()
        assert_close(y, layer.expected(x, ids, shares))


@on_gpu
@pytest.mark.parametrize("quantise", [lambda w: w, int4, fp8], ids=["bf16", "w4a16", "fp8"])
@pytest.mark.parametrize(("tokens", "pdl"), [(1, True), (16, None), (19, True), (300, True)])
def test_overlapping_launches_follow_each_new_routing(
    client, always_overlapping, quantise, tokens, pdl
):
    layer, x, (ids, shares) = Layer(quantise), random(tokens, K), choices(tokens)
    experts = client.prepare_experts(layer.gate_up, layer.down, pdl=pdl)
    experts(x, ids, shares)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts(x, ids, shares)
    for new_ids in (*(choices(tokens)[0] for _ in range(8)), torch.tensor([7, 0])):
        ids.copy_(new_ids)
        graph.replay()
        assert_close(y, layer.expected(x, ids, shares), 2**-3 if quantise is fp8 else 2**-6)


@on_gpu
@pytest.mark.parametrize("quantise", [lambda w: w, int4, fp8], ids=["bf16", "w4a16", "fp8"])
def test_a_few_tokens_have_the_bits_that_they_have_among_many(client, quantise):
    layer, x, (ids, shares) = Layer(quantise, local=(6, 1, 4)), random(40, K), choices(40)
    expert_map = torch.tensor([-1, 1, -1, -1, 2, -1, 0, -1], dtype=torch.int32)
    experts = client.prepare_experts(
        layer.gate_up, layer.down, expert_map=expert_map, batch_invariant=True
    )
    many = experts(x, ids, shares)
    for tokens in (1, 5, 16):
        assert torch.equal(experts(x[:tokens], ids[:tokens], shares[:tokens]), many[:tokens])


def test_the_first_capture_of_a_feed_forward_asks_for_a_warm_up(fake_gpu):
    layer, fake_gpu.capturing = Layer(), True
    with pytest.raises(gemmtune.KernelNotReady, match="warmup"):
        frozen_client().expert_feed_forward(random(4, K), layer.gate_up, layer.down, *choices(4))


@pytest.mark.parametrize("epilogue", ["gated_gelu", "clamped_swiglu"])
def test_mxfp4_experts_with_biases_and_another_gate(client, epilogue):
    gate_up, down = (
        on_host(gemmtune.Mxfp4Weight.quantise, weights(3, n, K) * 4) for n in (2 * K, N)
    )
    biases = {"gate_up_bias": random(3, 2 * K), "down_bias": random(3, N)}
    experts = client.prepare_experts(
        gate_up, down, epilogue=epilogue, layout="concatenated", **biases
    )
    x, ids, shares = random(5, K), int32([[2, 0], [1, 2], [0, 1], [2, 1], [1, 0]]), torch.rand(5, 2)

    both = product(x, gate_up) + biases["gate_up_bias"][:, None]
    outputs = product(GATES[epilogue](*both.chunk(2, -1)), down) + biases["down_bias"][:, None]
    expected = (outputs[ids, torch.arange(5)[:, None]] * shares[..., None]).sum(1)
    for run in (experts, torch.compile(experts, fullgraph=True, backend="aot_eager")):
        assert (run(x, ids, shares) - expected).norm() < 0.01 * expected.norm()


def test_experts_need_a_gate(fake_gpu):
    with pytest.raises(InvalidProblem, match="must be one of gated_silu, gated_gelu"):
        frozen_client().prepare_experts(weights(2, 32, K), weights(2, N, 16), epilogue="gelu")

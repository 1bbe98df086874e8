import itertools
import weakref

import pytest

import gemmtune
from gemmtune import InvalidProblem, Problem
from tests.client.tensors import (
    OWN,
    assert_close,
    frozen_client,
    interleaved,
    product,
    random,
    silu_gate,
    torch,
    weights,
)


@pytest.fixture(params=[OWN, "cublaslt"], ids=["own", "cublaslt"])
def client(request, device):
    return frozen_client(request.param)


@pytest.fixture
def own(device):
    return frozen_client(OWN)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(16, 256, 512), (2001, 264, 136), (3, 50257, 64), (33, 72, 1)]
)
def test_sizes(client, m, n, k):
    x, w = random(m, k), weights(n, k)
    y = client.linear(x, w)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert_close(y, product(x, w))


@pytest.mark.parametrize(("m", "n"), [(0, 64), (8, 0)])
def test_an_empty_output_is_neither_launched_nor_counted(client, m, n):
    assert client.linear(random(m, 128), weights(n, 128)).shape == (m, n)
    assert not client.stats().calls


def test_fp16_partial_sums_may_pass_the_range_that_the_whole_sum_is_within(client):
    x, w = torch.full((8, 32768), 8.0, dtype=torch.half), torch.ones(64, 32768, dtype=torch.half)
    w[:, 16384:] = -1
    assert not client.linear(x, w).any()


def test_k_of_zero_gives_the_epilogue_of_zero(client):
    bias, out = random(64), torch.full((5, 64), torch.nan, dtype=torch.bfloat16)
    client.linear(random(5, 0), weights(64, 0), bias, out=out)
    assert torch.equal(out, bias.expand(5, 64))


def test_misaligned_and_strided_views_leave_their_surroundings_alone(client):
    x, w = random(19, 141)[:, 1:137], weights(75, 139)[3:, 3:]
    frame = torch.full((21, 77), 7.0, dtype=torch.bfloat16)
    out = frame[1:20, 3:75]
    assert client.linear(x, w, out=out) is out
    assert_close(out, product(x, w))
    out.fill_(7)
    assert (frame == 7).all()


def test_padded_rows(client):
    x, w, out = random(16, 640)[:, 64:576], weights(256, 1024)[:, 512:], random(16, 320)[:, 64:]
    assert_close(client.linear(x, w, out=out), product(x, w))


def test_column_major_operands(client):
    x, w, out = random(64, 24).T, weights(64, 40).T, random(40, 24).T
    assert_close(client.linear(x, w, out=out), product(x, w))


@pytest.mark.parametrize("in_place", [True, False])
def test_alpha_and_beta(client, in_place):
    x, w, c = random(16, 512), weights(256, 512), random(16, 256)
    expected = 0.5 * product(x, w) - 2 * c.double()
    y = client.linear(x, w, alpha=0.5, beta=-2, c=c, out=c if in_place else None)
    assert_close(y, expected)


def test_c_is_not_read_where_beta_is_zero(client):
    x, w = random(16, 512), weights(256, 512)
    c = torch.full((16, 256), torch.nan, dtype=torch.bfloat16)
    assert_close(client.linear(x, w, c=c, out=c), product(x, w))


@pytest.mark.parametrize("shape", [(512,), (2, 8, 512), (2, 1, 2, 4, 512)])
def test_leading_dimensions(client, shape):
    x, w = random(*shape), weights(256, 512)
    assert_close(client.linear(x, w), product(x, w))


def test_what_no_kernel_can_read_in_place_is_copied(own):
    w, bias = weights(256, 1024)[:, ::2], random(512, dtype=torch.float32)[::2]
    for x in (random(4, 8, 512)[:, :4], random(1, 512).expand(16, 512)):
        assert_close(own.linear(x, w, bias), product(x, w) + bias, 2**-6)
    c = random(256, 16).T
    assert_close(own.linear(x, w, beta=1, c=c), product(x, w) + c)
    assert_close(own.linear(x, w, beta=1, c=c, out=random(16, 256)), product(x, w) + c)


def test_channel_scale_bias_gelu_and_fp32_output(own):
    x, w = random(16, 512, dtype=torch.half), weights(256, 512, dtype=torch.half)
    scale, bias = random(256, dtype=torch.float32), random(256, dtype=torch.float32)
    y = own.linear(x, w, bias, channel_scale=scale, epilogue="gelu", out_dtype=torch.float32)
    assert y.dtype == torch.float32
    assert_close(y, torch.nn.functional.gelu(product(x, w) * scale + bias), 1e-4)


def test_gated_silu(own):
    x, gate, up = random(16, 512), weights(136, 512), weights(136, 512)
    y = own.linear(x, interleaved(gate, up), epilogue="gated_silu")
    assert_close(y, silu_gate(x, gate, up))


@pytest.mark.parametrize(("allow_tf32", "tolerance"), [(False, 1e-5), (True, 4e-3)])
def test_fp32(device, allow_tf32, tolerance):
    x, w = random(16, 512, dtype=torch.float32), weights(256, 512, dtype=torch.float32)
    y = gemmtune.Client(None).linear(x, w, allow_tf32=allow_tf32)
    assert_close(y, product(x, w), tolerance)


def test_a_batch_invariant_row_has_the_same_bits_at_every_m(device):
    client = gemmtune.Client(None)
    x, w = random(300, 2048), weights(512, 2048)
    whole = client.linear(x, w, batch_invariant=True)
    assert_close(whole, product(x, w))
    for m in (1, 17, 130):
        assert torch.equal(client.linear(x[:m], w, batch_invariant=True), whole[:m])


def test_batch_invariant_views_have_one_key_at_every_m(fake_gpu):
    client, w = frozen_client(), weights(256, 512)
    for x in (random(4, 516)[:, :512], random(512, 4).T):
        for rows in (x[:1], x[1:2], x[:2]):
            assert_close(client.linear(rows, w, batch_invariant=True), product(rows, w))
    assert len({launch.problem.key for launch in fake_gpu.launches}) == 1
    with pytest.raises(InvalidProblem, match="out must be aligned as packed rows"):
        client.linear(x, w, out=random(4, 260)[:, :256], batch_invariant=True)


def test_a_chain_of_dependent_launches(own, always_overlapping):
    x, w = random(16, 512), weights(512, 512)
    chain = [x]
    for _ in range(6):
        chain.append(own.linear(chain[-1], w, pdl=True))
    for before, after in itertools.pairwise(chain):
        assert_close(after, product(before, w))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_an_output_of_more_than_2_to_the_31_elements(client):
    x, w = random(32769, 16), weights(65536, 16)
    y = client.linear(x, w)
    for rows in (slice(0, 2), slice(16383, 16386), slice(-3, None)):
        assert_close(y[rows], product(x[rows], w))


def test_a_plain_call_means_the_plain_problem_and_copies_nothing(fake_gpu):
    x, w = random(2, 8, 512), weights(256, 512)
    y = gemmtune.Client(None).linear(x, w, pdl=True)
    [(_, problem, operands, stream, pdl, _)] = fake_gpu.launches
    assert problem == Problem(16, 256, 512)
    assert [m.address for m in (operands.a, operands.b, operands.d)] == [
        tensor.data_ptr() for tensor in (x, w, y)
    ]
    assert (stream, pdl) == (fake_gpu.stream, True)


def test_calls_that_differ_only_in_alignment_are_different_problems(fake_gpu):
    client, wide, w = gemmtune.Client(None), random(16, 520), weights(256, 512)
    for start in (0, 1, 4, 8):
        client.linear(wide[:, start : start + 512], w)
    assert [launch.problem.a_alignment for launch in fake_gpu.launches] == [16, 2, 8, 16]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"w": weights(32, 65)}, r"x is \[4, 64\] and w is \[32, 65\]"),
        (lambda: {"w": weights(2, 32, 64)}, "experts go to grouped_linear"),
        (lambda: {"w": weights(32, 64, dtype=torch.half)}, "x is bf16 but w is fp16"),
        (lambda: {"w": weights(32, 64).to(torch.float8_e4m3fn)}, "e4m3 weights need their scales"),
        (lambda: {"x": random(4, 64).double()}, "x must be bf16, fp16 or fp32, not float64"),
        (lambda: {"x": [[1.0]]}, "expected a CuPy array or a PyTorch tensor"),
        (lambda: {"x": random(4, 64).requires_grad_()}, "computes no gradients"),
        (lambda: {"bias": random(31)}, r"bias must be \[32\], not \[31\]"),
        (lambda: {"out": random(4, 33)}, r"out must be \[4, 32\], not \[4, 33\]"),
        (lambda: {"out": random(4, 64)[:, ::2]}, "out must have contiguous"),
        (lambda: {"out": random(4, 32), "out_dtype": "fp32"}, "out is bf16, but out_dtype"),
        (lambda: {"x": (x := random(4, 64)), "w": weights(64, 64), "out": x}, "out overlaps x"),
        (lambda: {"beta": 1.0}, "no c to add"),
        (
            lambda: {"epilogue": "relu"},
            "epilogue must be one of gelu, gated_silu, gated_gelu, clamped_swiglu, not 'relu'",
        ),
    ],
)
def test_a_bad_call_is_named_and_launches_nothing(fake_gpu, change, message):
    with pytest.raises(InvalidProblem, match=message):
        gemmtune.Client(None).linear(**{"x": random(4, 64), "w": weights(32, 64)} | change())
    assert not fake_gpu.launches


def test_a_repeated_call_follows_whatever_has_changed(client):
    xs, biases, outs = (random(2, *shape) for shape in ((16, 128), (64,), (16, 64)))
    ws, alpha = [weights(64, 128) for _ in range(2)], torch.tensor(1.0, device="cpu")
    for _ in range(2):
        for x, w, bias, out, factor in itertools.product(xs, ws, biases, outs, (1.0, -2.0)):
            x.normal_()
            client.linear(x, w, bias, out=out, alpha=alpha.fill_(factor))
            assert_close(out, factor * product(x, w) + bias)


def test_a_call_is_worked_out_once_for_each_stream(fake_gpu):
    client, x, w, out = frozen_client(OWN), random(16, 128), weights(64, 128), random(16, 64)
    for fake_gpu.stream in (7, 8, 7, 8):
        client.linear(x, w, out=out)
    assert ([launch.stream for launch in fake_gpu.launches], fake_gpu.bindings) == ([7, 8, 7, 8], 2)


def test_a_remembered_call_keeps_no_array_alive(client):
    x, w = random(16, 128), weights(64, 128)
    arrays = [weakref.ref(array) for array in (x, w, client.linear(x, w))]
    del x, w
    assert [array() for array in arrays] == [None] * 3

"""Random operands, and references in float64."""

import pytest

import gemmtune

torch = pytest.importorskip("torch")

OWN = ("hopper_small", "hopper_persistent", "portable")


def frozen_client(families=()):
    """Being frozen, it launches its first choice and never a stand-in."""
    client = gemmtune.Client(None, families=families)
    client.freeze()
    return client


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def weights(*shape, dtype=torch.bfloat16):
    """Scaled so that a product's elements are about 1."""
    return (torch.randn(shape) / max(shape[-1], 1) ** 0.5).to(dtype)


def exact(w):
    return (w.dequantise() if isinstance(w, gemmtune.QuantisedWeight) else w).double()


def product(x, w):
    return x.double() @ exact(w).mT


def silu_gate(x, gate, up):
    return torch.nn.functional.silu(product(x, gate)) * product(x, up)


def assert_close(got, expected, tolerance=2**-7):
    """By default, two roundings to bf16."""
    torch.testing.assert_close(got.double(), expected, rtol=tolerance, atol=tolerance)

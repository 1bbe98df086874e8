"""Random operands, and references in float64."""

import pytest

torch = pytest.importorskip("torch")


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def weights(*shape, dtype=torch.bfloat16):
    """Scaled so that a product's elements are about 1."""
    return (torch.randn(shape) / max(shape[-1], 1) ** 0.5).to(dtype)


def product(x, w):
    return x.double() @ w.double().mT


def silu_gate(x, gate, up):
    return torch.nn.functional.silu(product(x, gate)) * product(x, up)


def assert_close(got, expected, tolerance=2**-7):
    """By default, two roundings to bf16."""
    torch.testing.assert_close(got.double(), expected, rtol=tolerance, atol=tolerance)

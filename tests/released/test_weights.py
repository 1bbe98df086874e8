"""Released packed weights stand for the values that they stood for."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import gemmtune
from gemmtune import Fp8Weight, Int4Weight, QuantisedWeight

QUANTISERS = {
    "w4a16-128": Int4Weight.quantise,
    "w4a16-32-fp16": lambda w: Int4Weight.quantise(w, group_size=32, a_dtype="fp16"),
    "w4a16-row-symmetric": lambda w: Int4Weight.quantise(w, group_size=None, symmetric=True),
    "fp8-tensor": lambda w: Fp8Weight.quantise(w, scaling="tensor"),
    "fp8-channel": lambda w: Fp8Weight.quantise(w, scaling="channel"),
    "fp8-block": lambda w: Fp8Weight.quantise(w, scaling="block"),
}


@pytest.fixture
def folder(released):
    return released / "weights"


@pytest.fixture
def listed(folder):
    return json.loads((folder / "weights.json").read_text())


def assert_unchanged(weight, entry):
    values = np.asarray(weight.dequantise()) + 0.0  # Which makes −0 into 0.
    assert list(values.shape) == entry["shape"]
    assert hashlib.sha256(values.tobytes()).hexdigest() == entry["sha256"]
    if isinstance(weight, Fp8Weight):
        assert weight.activations == "dynamic"


@pytest.mark.parametrize("kind", QUANTISERS)
def test_a_saved_file_and_a_header_with_its_state_open(kind, folder, listed):
    for shape, gate_up in (("plain", None), ("gated", "interleaved"), ("experts", None)):
        name = f"{kind}-{shape}"
        with np.load(folder / f"{name}.state.npz") as state:
            restored = QuantisedWeight.restore(listed[name]["header"], dict(state))
        for weight in (restored, QuantisedWeight.load(folder / f"{name}.npz", like=np.empty(0))):
            assert_unchanged(weight, listed[name])
            assert weight.gate_up == gate_up


@pytest.mark.parametrize("kind", QUANTISERS)
def test_a_layers_state_dict_loads(kind, folder, listed):
    torch = pytest.importorskip("torch")
    from gemmtune.torch import TunedLinear

    entry = listed[f"{kind}-plain"]
    n, k = entry["shape"]
    with gemmtune.Client(None, device="h100", cache_dir=False) as client:
        bias = torch.nn.Parameter(torch.zeros(n, dtype=torch.bfloat16))
        layer = TunedLinear(client, QUANTISERS[kind](torch.ones(n, k)), bias)
        layer.load_state_dict(torch.load(folder / f"{kind}-plain.pt"))

    state = {name.removeprefix("weight_"): array for name, array in layer.state_dict().items()}
    assert state.pop("bias").tolist() == list(range(n))
    assert_unchanged(QuantisedWeight.restore(state.pop("header").tolist(), state), entry)


@pytest.mark.parametrize("scaling", ["tensor", "channel", "block"])
def test_a_ragged_weight_is_padded_as_it_loads(scaling):
    torch = pytest.importorskip("torch")
    from gemmtune.torch import TunedLinear

    folder = Path(__file__).with_name("e71e743-ragged")
    saved = torch.load(folder / "layers.pt")[scaling]
    state, values = saved["state_dict"], saved["values"]
    assert state["weight_data"].shape == values.shape
    with gemmtune.Client(None, device="h100", cache_dir=False) as client:
        layer = TunedLinear(client, Fp8Weight.quantise(torch.ones_like(values), scaling=scaling))
        layer.load_state_dict(state)
        wider = Fp8Weight.quantise(torch.ones(len(values), values.shape[1] + 1), scaling=scaling)
        with pytest.raises(RuntimeError, match="packed for another size"):
            TunedLinear(client, wider).load_state_dict(state)

    for weight in (layer.current_weight(), Fp8Weight.load(folder / f"{scaling}.npz", like=values)):
        assert weight.padding and torch.equal(weight.dequantise(), values)

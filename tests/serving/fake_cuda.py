"""Makes PyTorch, and the libraries that link to the driver, believe that there is an H100."""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch


def stub_driver():
    """A server's libraries call it only to launch. A real card is hidden."""
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        with tempfile.NamedTemporaryFile(suffix=name) as stub:
            link = ["g++", "-shared", f"-Wl,-soname,{name}", "-xc", os.devnull, "-o", stub.name]
            subprocess.run(link, check=True)
            ctypes.CDLL(stub.name)
    sys.setdlopenflags(os.RTLD_LAZY)
    sys.modules["humming"] = None  # It alone asks the driver about the card as a layer is made.


def fake_card():
    card = SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        major=9,
        minor=0,
        total_memory=80 << 30,
        multi_processor_count=132,
        is_integrated=False,
        shared_memory_per_block_optin=232448,
    )
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda.Stream = torch.cuda.Event = torch.Event = torch.cuda.current_stream = mock.MagicMock
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch.cuda.set_stream = torch.Tensor.record_stream = lambda *_: None
    torch.cuda.is_current_stream_capturing = lambda: False
    for name in ("empty_cache", "synchronize", "max_memory_allocated"):
        setattr(torch.accelerator, name, lambda *_: 0)
    torch._C._accelerator_setAllocatorSettings = lambda settings: None

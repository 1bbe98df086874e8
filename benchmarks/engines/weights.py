"""Random weights that behave like trained ones, and depend only on each parameter's name.

A server's dummy weights may be zero in FP8 and unwritten in 4 bits. Zeros draw less power, and send
every token to the same experts. So does any bias that all weights share, so these have no mean.
"""

import zlib
from collections.abc import Iterator

import torch

from benchmarks.engines.cases import GROUP_SIZE

WEIGHT_STD = 0.016
"""About 1 / √hidden_size, at which a projection keeps its input's size."""

_INT4_STD = 2.7
_FP8_STD = 100.0
_FP8_MAX = 448.0
_CHUNK_ELEMENTS = 1 << 25


@torch.no_grad()
def randomise(model: torch.nn.Module) -> None:
    """Fill a model whose parameters still lie as its checkpoint has them."""
    for path, module in model.named_modules():
        tensors = {name: value.data for name, value in module.named_parameters(recurse=False)}
        for name, tensor in tensors.items():
            random = torch.Generator(tensor.device)
            random.manual_seed(zlib.crc32(f"{path}.{name}".encode()))
            _fill(path, name, tensors, random)


def _fill(path: str, name: str, tensors: dict[str, torch.Tensor], random: torch.Generator) -> None:
    tensor = tensors[name]
    if name.endswith("weight_packed"):
        for chunk in _chunks(tensor.view(torch.uint8)):
            chunk.copy_(_nibbles(chunk, random) << 4 | _nibbles(chunk, random))
    elif tensor.dtype == torch.float8_e4m3fn:
        for chunk in _chunks(tensor):
            chunk.copy_(_normal(chunk, _FP8_STD, random).clamp_(-_FP8_MAX, _FP8_MAX))
    elif name.endswith(("weight_scale", "weight_scale_inv")):
        packed = any(other.endswith("weight_packed") for other in tensors)
        scale = WEIGHT_STD / (_INT4_STD if packed else _FP8_STD)
        tensor.uniform_(0.75 * scale, 1.25 * scale, generator=random)
    elif name.endswith("weight_shape"):
        words = tensors[name.replace("shape", "packed")]
        n, k_words = words.shape if words.dim() == 2 else words.mT.shape[1:]  # Experts: [k, n].
        tensor.copy_(torch.tensor([n, 8 * k_words]))
    elif name.endswith("g_idx"):
        tensor.copy_(torch.arange(tensor.shape[-1]) // GROUP_SIZE)
    elif name.endswith("g_idx_sort_indices"):
        tensor.copy_(torch.arange(tensor.shape[-1]))
    elif name.endswith("weight") and tensor.dim() == 1:  # A norm's.
        tensor.fill_(1)
    elif name.endswith("weight"):
        tensor.normal_(std=1 if path.endswith("embed_tokens") else WEIGHT_STD, generator=random)


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    yield from tensor.view(-1).split(_CHUNK_ELEMENTS)


def _normal(like: torch.Tensor, std: float, random: torch.Generator) -> torch.Tensor:
    values = torch.empty(like.shape, dtype=torch.float32, device=like.device)
    return values.normal_(std=std, generator=random)


def _nibbles(like: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    return _normal(like, _INT4_STD, random).round_().clamp_(-7, 7).add_(8).to(torch.uint8)

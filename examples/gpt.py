"""A small GPT that reads and writes bytes, and some text for it."""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional


def reference_text() -> str:
    """Python's language reference."""
    return "\n".join(topics.values())


def windows_of(text: bytes, size: int, stride: int) -> Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, size, stride)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class GPT(nn.Module):
    def __init__(self, context: int, layers: int = 4, width: int = 256, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        nn.init.normal_(self.tokens.weight, std=0.1)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte of `text` from those before it."""
        logits = self.head(self.blocks(self.tokens(text[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())

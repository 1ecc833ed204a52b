"""A small GPT, and sequences that it can learn."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, CONTEXT, WIDTH, HEADS = 32, 8, 16, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        # The keys' bias has no true gradient, and Adam would turn its rounding noise into steps.
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool, device=x.device).triu(1)
        weights = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class GPT(nn.Module):
    """Two blocks, and a head that is tied to the embedding. Returns the loss."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Parameter(0.2 * torch.randn(VOCABULARY, WIDTH))
        self.positions = nn.Parameter(0.2 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH))

    def forward(self, tokens):
        # A product, since an embedding's backward on a GPU adds in no fixed order.
        x = functional.one_hot(tokens[:, :-1], VOCABULARY).to(self.embedding.dtype) @ self.embedding
        logits = self.blocks(x + self.positions) @ self.embedding.T
        return functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def sequences(rank, step):
    """Each counts on from a random token, by one or by two."""
    generator = torch.Generator().manual_seed(1000 * step + rank.index)
    starts, strides = torch.randint(VOCABULARY, (2, 8, 1), generator=generator)
    return ((starts + (1 + strides % 2) * torch.arange(CONTEXT + 1)) % VOCABULARY).to(rank.device)

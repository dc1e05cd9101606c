from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Sizes:
    """A layer small enough for a CPU. The defaults have Qwen3-30B-A3B's proportions at a quarter of its width."""

    tokens: int = 128
    hidden: int = 512
    heads: int = 16
    kv_heads: int = 2
    head_dim: int = 64  # of MLA: the value's, and the key's without RoPE
    dense_width: int = 1536
    expert_width: int = 192
    experts: int = 32
    top_k: int = 8
    vocab: int = 4096
    q_rank: int = 96
    kv_rank: int = 32
    rope_dim: int = 32

    @property
    def hidden_bytes(self) -> int:
        return 2 * self.tokens * self.hidden

    @property
    def logits_bytes(self) -> int:
        return 2 * self.tokens * self.vocab

    def labels(self) -> torch.Tensor:
        return torch.arange(self.tokens) % self.vocab


FINE = Sizes(
    tokens=256, hidden=256, heads=8, kv_heads=1, dense_width=768, expert_width=96, experts=16, q_rank=48, vocab=2048
)
"""Many narrow experts, and wide attention."""
COARSE = Sizes(tokens=128, hidden=256, heads=4, kv_heads=2, dense_width=1024, expert_width=384, experts=8, top_k=2)
"""Few wide experts, as in Mixtral."""


def activations(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def initialized(module: torch.nn.Module) -> torch.nn.Module:
    """Seeded BF16 parameters. Buffers keep their type, as under mixed precision."""
    generator = torch.Generator().manual_seed(1)
    for parameter in module.parameters():
        parameter.data = (0.05 * torch.randn(parameter.shape, generator=generator)).bfloat16()
    return module.train()

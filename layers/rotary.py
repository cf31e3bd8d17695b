"""Rotary position embedding, with the ways in which models stretch it. It has no parameters."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

SCALING_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


@dataclass(frozen=True)
class RotaryEmbedding:
    """Rotates the first `size` features of each head: as two halves, or in neighbouring pairs if `interleaved`.

    `trained_positions` is the context before stretching. `band` holds the numbers of turns within it between which
    frequencies go from fully stretched to untouched. "proportional" turns only the first `fraction` of the pairs.
    """

    size: int
    theta: float = 10000.0
    kind: str = "default"
    factor: float = 1.0
    trained_positions: int = 0
    band: tuple[float, float] = (1.0, 32.0)
    whole_band: bool = True
    magnitude: float = 1.0
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    fraction: float = 1.0
    interleaved: bool = False

    def frequencies(self, length: int) -> Tensor:
        theta = self.theta
        if self.kind == "dynamic" and length > self.trained_positions:
            stretch = self.factor * length / self.trained_positions - self.factor + 1
            theta *= stretch ** (self.size / (self.size - 2))
        pairs = torch.arange(self.size // 2, dtype=torch.float32)
        plain = 1.0 / theta ** (2 * pairs / self.size)
        match self.kind:
            case "linear":
                return plain / self.factor
            case "proportional":
                return plain / self.factor * (pairs < int(self.fraction * self.size // 2))
            case "longrope":
                return plain / torch.tensor(
                    self.long_factors if length > self.trained_positions else self.short_factors
                )
            case "llama3":
                turns = self.trained_positions * plain / (2 * math.pi)
                kept = ((turns - self.band[0]) / max(self.band[1] - self.band[0], 1e-9)).clamp(0, 1)
                return torch.lerp(plain / self.factor, plain, kept)
            case "yarn":
                first, last = self._yarn_pairs()
                return torch.lerp(plain, plain / self.factor, ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1))
        return plain

    def _yarn_pairs(self) -> tuple[float, float]:
        last, first = (
            self.size * math.log(self.trained_positions / (2 * math.pi * turns)) / (2 * math.log(self.theta))
            for turns in self.band
        )
        if self.whole_band:
            first, last = math.floor(first), math.ceil(last)
        return max(first, 0), min(last, self.size - 1)

    def __call__(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """`x` is [tokens, heads, features]; positions count from 0 unless given."""
        positions = torch.arange(len(x)) if positions is None else positions.cpu()
        length = int(positions.max()) + 1 if len(positions) else 0
        angles = torch.outer(positions.float(), self.frequencies(length))[:, None]
        cos, sin = (self.magnitude * angles.cos()).to(x), (self.magnitude * angles.sin()).to(x)
        turned, rest = x[..., : self.size], x[..., self.size :]
        first, second = (turned[..., 0::2], turned[..., 1::2]) if self.interleaved else turned.chunk(2, -1)
        halves = first * cos - second * sin, second * cos + first * sin
        return torch.cat([torch.stack(halves, -1 if self.interleaved else -2).flatten(-2), rest], -1)

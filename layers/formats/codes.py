"""Arithmetic that several formats share: packing bits, and one value for each cell of a grid."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from layers.cuts import ceil_div

# A cell's rows and columns. None is the whole axis.
Grid = tuple[int | None, int | None]

# Where the even codes of a word come first, and the odd ones after them.
EVEN_THEN_ODD = (0, 2, 4, 6, 1, 3, 5, 7)
_SMALLEST_SCALE = 2.0**-14


def pack(codes: Tensor, bits: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """Unsigned codes as one stream of bits along the last axis, low bits first, ending in zeros to fill a word."""
    piece = bits if 8 % bits == 0 else 1
    pieces = _pieces(codes.to(torch.uint8), bits, piece)
    pieces = functional.pad(pieces, (0, -pieces.shape[-1] % (8 * dtype.itemsize // piece)))
    return _joined(pieces, 8, piece).flatten().contiguous().view(dtype).view(*codes.shape[:-1], -1)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes along the last axis, as uint8."""
    piece = bits if 8 % bits == 0 else 1
    stream = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    return _joined(_pieces(stream, 8, piece)[..., : count * bits // piece], bits, piece)


def _shifts(bits: int, piece: int, like: Tensor) -> Tensor:
    return torch.arange(0, bits, piece, dtype=torch.uint8, device=like.device)


def _pieces(values: Tensor, bits: int, piece: int) -> Tensor:
    if bits == piece:
        return values
    return ((values.unsqueeze(-1) >> _shifts(bits, piece, values)) & (2**piece - 1)).flatten(-2)


def _joined(pieces: Tensor, bits: int, piece: int) -> Tensor:
    if bits == piece:
        return pieces
    return (pieces.unflatten(-1, (-1, bits // piece)) << _shifts(bits, piece, pieces)).sum(-1, dtype=torch.uint8)


def shuffled(values: Tensor, order: tuple[int, ...]) -> Tensor:
    """Position i of each run along the last axis takes the element at `order[i]`."""
    return values.unflatten(-1, (-1, len(order)))[..., list(order)].flatten(-2)


def unshuffled(values: Tensor, order: tuple[int, ...]) -> Tensor:
    return shuffled(values, tuple(sorted(range(len(order)), key=order.__getitem__)))


def cell_maxima(values: Tensor, grid: Grid) -> Tensor:
    """The largest value in each cell, or zero if that is larger. The last cell of an axis may be partial."""
    rows, columns = (cell or size for cell, size in zip(grid, values.shape, strict=True))
    padded = functional.pad(values.float(), (0, -values.shape[1] % columns, 0, -len(values) % rows))
    return padded.reshape(-1, rows, ceil_div(values.shape[1], columns), columns).amax((1, 3)).clamp(min=0)


def spread(cells: Tensor, grid: Grid, output_size: int, input_size: int) -> Tensor:
    """One float32 for each cell, in a shape that broadcasts over the weight."""
    values = cells.float()
    for axis, (cell, size) in enumerate(zip(grid, (output_size, input_size), strict=True)):
        if cell is not None and cell > 1:
            values = values.repeat_interleave(cell, axis).narrow(axis, 0, size)
    return values


class Rounded(NamedTuple):
    """weight ≈ (codes − zeros) × scales, with codes [output, input] and the others [output, groups]."""

    codes: Tensor
    zeros: Tensor
    scales: Tensor

    @classmethod
    def of(cls, weight: Tensor, bits: int, group: int | None, symmetric: bool, lowest_zero: int = 0) -> Rounded:
        """Round to nearest. The scales keep `weight`'s dtype."""
        grid, top = (1, group), 2**bits - 1
        high, low = cell_maxima(weight, grid), cell_maxima(-weight, grid)
        span = 2 * torch.maximum(high, low) if symmetric else high + low
        scales = (span / top).clamp(min=_SMALLEST_SCALE).to(weight.dtype)
        middle = torch.full_like(span, 2 ** (bits - 1))
        zeros = middle if symmetric else (low / scales).round().clamp(lowest_zero, top)
        codes = (weight.float() / spread(scales, grid, *weight.shape)).round() + spread(zeros, grid, *weight.shape)
        return cls(codes.clamp(0, top).to(torch.uint8), zeros.to(torch.uint8), scales)

    def weight(self, group: int | None) -> Tensor:
        zeros, scales = (spread(cells, (1, group), *self.codes.shape) for cells in (self.zeros, self.scales))
        return (self.codes.float() - zeros) * scales

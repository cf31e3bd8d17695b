"""Marlin on disk: symmetric 4-bit codes in 16×16 tiles, shuffled within each run of four tiles along the output."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from layers.formats.codes import EVEN_THEN_ODD, Rounded, pack, shuffled, unpack, unshuffled
from layers.formats.grouped import GroupedMethod
from layers.formats.stored import OUTPUT, Along, StoredTensor

TILE = 16

# Each of a warp's 32 threads reads one word of each of four tiles: two pairs of inputs, for two outputs 8 apart.
_WEIGHT_ORDER = tuple(
    tile * TILE * TILE + (2 * (thread % 4) + code % 2 + 8 * (code // 2 % 2)) * TILE + thread // 4 + 8 * (code // 4)
    for thread, tile, code in product(range(32), range(4), EVEN_THEN_ODD)
)
_GROUP_SCALE_ORDER = tuple(low + 8 * high for low, high in product(range(8), repeat=2))
_ROW_SCALE_ORDER = tuple(2 * pair + 8 * high + low for pair, high, low in product(range(4), range(4), range(2)))


@dataclass(frozen=True)
class MarlinMethod(GroupedMethod):
    """AutoGPTQ names the tensors `B` and `s`, and AutoAWQ `qweight` and `scales`."""

    names: tuple[str, str] = ("B", "s")

    @property
    def name(self) -> str:
        return "marlin"

    @property
    def _scale_order(self) -> tuple[int, ...]:
        return _GROUP_SCALE_ORDER if self.group_size else _ROW_SCALE_ORDER

    def describe(self) -> tuple[StoredTensor, ...]:
        tiles = Along("input", TILE, unit="Marlin tile", exact=True)
        runs = Along("output", 4 * TILE, 4 * TILE * TILE // 8, unit="Marlin tile run", exact=True)
        return (
            StoredTensor(self.names[0], (tiles, runs), torch.int32),
            StoredTensor(self.names[1], (self.groups(), OUTPUT)),
        )

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        (codes, _, scales), _ = self.rounded(weight)
        tiles = codes.t().reshape(-1, TILE, len(codes) // TILE, TILE).transpose(1, 2).flatten(1)
        return {
            self.names[0]: pack(shuffled(tiles, _WEIGHT_ORDER), self.bits),
            self.names[1]: shuffled(scales.t(), self._scale_order).contiguous(),
        }

    def unpacked(self, tensors: Mapping[str, Tensor], output_size: int, input_size: int) -> Rounded:
        tiles = unshuffled(unpack(tensors[self.names[0]], self.bits, output_size * TILE), _WEIGHT_ORDER)
        codes = tiles.unflatten(1, (-1, TILE, TILE)).transpose(1, 2).reshape(input_size, output_size).t()
        scales = unshuffled(tensors[self.names[1]], self._scale_order).t()
        return Rounded(codes, self.middle(scales), scales)

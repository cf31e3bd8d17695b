"""BitBLAS: codes packed into bytes along the input axis, either row by row or in 16×16 tiles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from layers import loading
from layers.cuts import Geometry
from layers.formats.codes import Rounded, pack, shuffled, unpack, unshuffled
from layers.formats.grouped import GroupedMethod
from layers.formats.stored import OUTPUT, Along, StoredTensor

TILE = 16


@dataclass(frozen=True)
class BitblasMethod(GroupedMethod):
    """`tiled` is `propagate_b`. GPTQModel calls the zeros `qzeros`; `float_zeros` stores them unpacked."""

    tiled: bool = False
    zeros_name: str = "zeros"
    float_zeros: bool = False

    @property
    def name(self) -> str:
        return "bitblas"

    @property
    def _word_order(self) -> tuple[int, ...]:
        """Fast decoding puts a word's even codes in its low half, and the odd ones in its high half."""
        codes = 32 // self.bits
        return (*range(0, codes, 2), *range(1, codes, 2)) if self.bits < 8 else (0,)

    def describe(self) -> tuple[StoredTensor, ...]:
        weight = StoredTensor("qweight", (OUTPUT, self.packed("input")._replace(stored=4)), torch.int8)
        if self.tiled:
            rows, columns = (Along(axis, TILE, unit="BitBLAS tile", exact=True) for axis in ("output", "input"))
            weight = weight._replace(dims=(rows, columns, TILE, TILE * self.bits // 8))
        zeros = StoredTensor("zeros", (self.groups(), self.packed("output", 8)), torch.int8, disk_name=self.zeros_name)
        if self.float_zeros:
            zeros = zeros._replace(dims=(OUTPUT, self.groups()), dtype=None)
        return weight, StoredTensor("scales", (OUTPUT, self.groups())), zeros

    def check(self, geometry: Geometry, layer: str) -> None:
        super().check(geometry, layer)
        loading.require_multiple(geometry.input, TILE, "BitBLAS tile", layer, "input")
        for part in geometry.parts:
            loading.require_multiple(part, TILE, "BitBLAS tile", layer, "output")

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        (codes, zeros, scales), _ = self.rounded(weight)
        if self.tiled:
            tiles = codes.reshape(len(codes) // TILE, TILE, -1, TILE).transpose(1, 2).flatten(2)
            qweight = pack(shuffled(tiles, self._word_order), self.bits, torch.int8).unflatten(2, (TILE, -1))
        else:
            qweight = pack(shuffled(codes, self._word_order), self.bits, torch.int8)
        stored_zeros = zeros.to(scales.dtype) if self.float_zeros else pack(zeros.t(), self.bits, torch.int8)
        return {"qweight": qweight, "scales": scales, "zeros": stored_zeros}

    def unpacked(self, tensors: Mapping[str, Tensor], output_size: int, input_size: int) -> Rounded:
        if self.tiled:
            tiles = unshuffled(unpack(tensors["qweight"].flatten(2), self.bits, TILE * TILE), self._word_order)
            codes = tiles.unflatten(2, (TILE, TILE)).transpose(1, 2).reshape(output_size, input_size)
        else:
            codes = unshuffled(unpack(tensors["qweight"], self.bits, input_size), self._word_order)
        zeros = tensors["zeros"] if self.float_zeros else unpack(tensors["zeros"], self.bits, output_size).t()
        return Rounded(codes, zeros, tensors["scales"])

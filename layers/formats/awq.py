"""AWQ's `gemm` layout: 4-bit codes and zeros, both packed along the output axis."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from layers.formats.codes import EVEN_THEN_ODD, Rounded, pack, shuffled, unpack, unshuffled
from layers.formats.grouped import GroupedMethod
from layers.formats.stored import INPUT, OUTPUT, StoredTensor


@dataclass(frozen=True)
class AwqMethod(GroupedMethod):
    symmetric: bool = False

    @property
    def name(self) -> str:
        return "awq"

    def describe(self) -> tuple[StoredTensor, ...]:
        return (
            StoredTensor("qweight", (INPUT, self.packed("output")), torch.int32),
            StoredTensor("qzeros", (self.groups(), self.packed("output")), torch.int32),
            StoredTensor("scales", (self.groups(), OUTPUT)),
        )

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        (codes, zeros, scales), _ = self.rounded(weight)
        qweight, qzeros = (pack(shuffled(values.t(), EVEN_THEN_ODD), self.bits) for values in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.t().contiguous()}

    def unpacked(self, tensors: Mapping[str, Tensor], output_size: int, input_size: int) -> Rounded:
        codes, zeros = (
            unshuffled(unpack(tensors[name], self.bits, output_size), EVEN_THEN_ODD).t()
            for name in ("qweight", "qzeros")
        )
        return Rounded(codes, zeros, tensors["scales"].t())

"""compressed-tensors' `pack-quantized` layout, as in W4A16 and W8A16."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from layers.formats.codes import Rounded, pack, unpack
from layers.formats.grouped import GroupedMethod
from layers.formats.stored import INPUT, OUTPUT, StoredTensor, metadata


@dataclass(frozen=True)
class PackedIntMethod(GroupedMethod):
    """`scattered` is `actorder: group`."""

    scattered: bool = False

    @property
    def name(self) -> str:
        return f"w{self.bits}a16"

    @property
    def order_name(self) -> str | None:
        return "weight_g_idx" if self.scattered and self.group_size else None

    def describe(self) -> tuple[StoredTensor, ...]:
        tensors = [
            StoredTensor("weight_packed", (OUTPUT, self.packed("input", exact=False)), torch.int32),
            StoredTensor("weight_scale", (OUTPUT, self.groups())),
            metadata("weight_shape", (2,), torch.int64),
        ]
        if not self.symmetric:
            dims = self.packed("output", exact=False), self.groups()
            tensors.append(StoredTensor("weight_zero_point", dims, torch.int32))
        if self.order_name:
            tensors.append(StoredTensor(self.order_name, (INPUT,), torch.int32, "shared"))
        return tuple(tensors)

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        (codes, zeros, scales), groups = self.rounded(weight)
        tensors = {
            "weight_packed": pack(codes, self.bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor(weight.shape),
            "weight_zero_point": pack(zeros.t(), self.bits).t().contiguous(),
            "weight_g_idx": groups,
        }
        return {stored.name: tensors[stored.name] for stored in self.stored_tensors()}

    def unpacked(self, tensors: Mapping[str, Tensor], output_size: int, input_size: int) -> Rounded:
        codes, scales = unpack(tensors["weight_packed"], self.bits, input_size), tensors["weight_scale"]
        if self.symmetric:
            return Rounded(codes, self.middle(scales), scales)
        return Rounded(codes, unpack(tensors["weight_zero_point"].t(), self.bits, output_size).t(), scales)

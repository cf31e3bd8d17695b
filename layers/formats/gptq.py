"""GPTQ: codes packed along the input axis, zeros along the output axis."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from layers.formats.codes import Rounded, pack, unpack
from layers.formats.grouped import GroupedMethod
from layers.formats.stored import INPUT, OUTPUT, StoredTensor


@dataclass(frozen=True)
class GptqMethod(GroupedMethod):
    """Zeros are stored less `zero_offset`: 1, or 0 in `gptq_v2`.

    An engine may leave out what it can work out: `g_idx` without `desc_act`, and the zeros of a symmetric weight.
    """

    desc_act: bool = False
    zero_offset: int = 1
    holds_g_idx: bool = True
    holds_zeros: bool = True

    @property
    def name(self) -> str:
        return "gptq"

    @property
    def order_name(self) -> str | None:
        return "g_idx" if self.desc_act and self.group_size else None

    def describe(self) -> tuple[StoredTensor, ...]:
        groups = self.groups(exact=False)
        tensors = [
            StoredTensor("qweight", (self.packed("input"), OUTPUT), torch.int32),
            StoredTensor("scales", (groups, OUTPUT)),
        ]
        if self.holds_zeros:
            tensors.append(StoredTensor("qzeros", (groups, self.packed("output")), torch.int32))
        if self.holds_g_idx:
            tensors.append(StoredTensor("g_idx", (INPUT,), torch.int32, "shared"))
        return tuple(tensors)

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        (codes, zeros, scales), groups = self.rounded(weight, lowest_zero=self.zero_offset)
        tensors = {
            "qweight": pack(codes, self.bits).t().contiguous(),
            "scales": scales.t().contiguous(),
            "qzeros": pack(zeros.t() - self.zero_offset, self.bits),
            "g_idx": groups,
        }
        return {stored.name: tensors[stored.name] for stored in self.stored_tensors()}

    def unpacked(self, tensors: Mapping[str, Tensor], output_size: int, input_size: int) -> Rounded:
        codes, scales = unpack(tensors["qweight"].t(), self.bits, input_size), tensors["scales"].t()
        if not self.holds_zeros:
            return Rounded(codes, self.middle(scales), scales)
        return Rounded(codes, unpack(tensors["qzeros"], self.bits, output_size).t().int() + self.zero_offset, scales)

"""A fused layer whose parts differ in format, so that each has parameters of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from layers.cuts import Geometry
from layers.errors import ShardError
from layers.formats.base import LinearMethod
from layers.formats.stored import StoredTensor

if TYPE_CHECKING:
    from layers.linear import LinearBase


@dataclass(frozen=True)
class PerPartMethod(LinearMethod):
    """Part i holds its tensors as `<name>_<i>`. The checkpoint stores the parts separately."""

    parts: tuple[LinearMethod, ...]

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(method.name for method in self.parts))

    def of_part(self, index: int) -> LinearMethod:
        return self.parts[index]

    def describe(self) -> tuple[StoredTensor, ...]:
        raise self._no_single_tensor()

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        raise self._no_single_tensor()

    def dequantize(self, tensors: Mapping[str, Tensor], output_size: int, input_size: int) -> Tensor:
        raise self._no_single_tensor()

    def _no_single_tensor(self) -> ShardError:
        return ShardError(f"parts in different formats ({self.name}) cannot be stored as one fused tensor")

    def check(self, geometry: Geometry, layer: str) -> None:
        if len(geometry.parts) != len(self.parts):
            raise ShardError(f"{layer}: {len(self.parts)} formats were given for {len(geometry.parts)} parts")
        for index, method in enumerate(self.parts):
            method.check(geometry.of_part(index), layer)

    def create_weights(self, layer: LinearBase) -> None:
        if layer.options.get("stored_as") and len(layer.checkpoint_modules) != len(self.parts):
            raise self._no_single_tensor()
        for index, method in enumerate(self.parts):
            for stored in method.stored_tensors():
                layer.hold_part(stored, index, f"{stored.name}_{index}")

    def part_weight(self, tensors: Mapping[str, Tensor], geometry: Geometry, part: int) -> Tensor:
        method = self.parts[part]
        own = {stored.name: tensors[f"{stored.name}_{part}"] for stored in method.stored_tensors()}
        return method.local_weight(own, geometry.of_part(part)).float()

    def local_bias(self, bias: Tensor, geometry: Geometry) -> Tensor:
        pieces = bias.split([part.size for part in geometry.parts])
        return torch.cat([self.parts[i].local_bias(piece, geometry.of_part(i)) for i, piece in enumerate(pieces)])

"""The interface between a linear layer and its weight format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from layers import loading
from layers.cuts import Geometry
from layers.formats.stored import INPUT, OUTPUT, StoredTensor

if TYPE_CHECKING:
    from layers.linear import LinearBase


@dataclass(frozen=True)
class LinearMethod(ABC):
    """A weight format. Subclasses are frozen, and know only one unfused, unsharded weight [output, input]."""

    name: ClassVar[str]

    @abstractmethod
    def stored_tensors(self) -> tuple[StoredTensor, ...]: ...

    @abstractmethod
    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        """The tensors that a checkpoint stores for `weight`, by `StoredTensor.name`."""

    @abstractmethod
    def dequantize(self, tensors: Mapping[str, Tensor], output_size: int, input_size: int) -> Tensor:
        """The weight that `tensors` stand for."""

    def check(self, geometry: Geometry, layer: str) -> None:
        """Refuse a shard that would need repacking."""
        for stored in self.stored_tensors():
            loading.check_alignment(stored, geometry, layer)

    def create_weights(self, layer: LinearBase) -> None:
        for stored in self.stored_tensors():
            layer.hold(stored, layer.geometry)

    def process_weights_after_loading(self, layer: LinearBase) -> None:  # noqa: B027 - most formats have nothing to do
        """Decode or repack. Loaders only copy, so that they can be traced."""

    def local_weight(self, tensors: Mapping[str, Tensor], geometry: Geometry) -> Tensor:
        """A rank's fused weight, from its parameters."""
        parts = [
            self.dequantize(
                {s.name: loading.part_view(s, geometry, tensors[s.name], index) for s in self.stored_tensors()},
                part.size,
                geometry.input.size,
            )
            for index, part in enumerate(geometry.parts)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Computes in `x`'s dtype, so a float32 input gives a float32 forward over weights of any type."""
        weight = self.local_weight(dict(layer.named_parameters(recurse=False)), layer.geometry)
        return functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


@dataclass(frozen=True)
class UnquantizedLinearMethod(LinearMethod):
    name = "unquantized"

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        return (StoredTensor("weight", (OUTPUT, INPUT)),)

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        return {"weight": weight}

    def dequantize(self, tensors: Mapping[str, Tensor], output_size: int, input_size: int) -> Tensor:
        return tensors["weight"]

    def local_weight(self, tensors: Mapping[str, Tensor], geometry: Geometry) -> Tensor:
        return tensors["weight"]


UNQUANTIZED = UnquantizedLinearMethod()


class QuantConfig(ABC):
    """Which format each layer of a checkpoint has."""

    @abstractmethod
    def method_for(self, modules: Sequence[str]) -> LinearMethod:
        """The format of the checkpoint's `modules`, which one fused layer holds and which must therefore agree."""

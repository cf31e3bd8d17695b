"""GGUF: each row is a run of self-contained blocks. The `gguf` package knows their sizes and decodes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter

from layers import loading
from layers.cuts import Geometry
from layers.errors import ConfigError, LoadError
from layers.formats.base import LinearMethod
from layers.formats.stored import INPUT, OUTPUT, Along, StoredTensor, metadata
from layers.loadable import Held

if TYPE_CHECKING:
    from layers.linear import LinearBase

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _library() -> ModuleType:
    try:
        import gguf
    except ImportError:
        raise ConfigError("GGUF weights need the gguf package: pip install 'shardlens[gguf]'") from None
    return gguf


def block_type(name: str | int) -> Any:
    """The library's type with this name or number."""
    types = _library().GGMLQuantizationType
    try:
        return types[name] if isinstance(name, str) else types(name)
    except (KeyError, ValueError):
        raise ConfigError(f"{name!r:.40} is not a GGUF tensor type that the gguf package knows") from None


def _decoded(blocks: Tensor, name: str) -> Tensor:
    try:
        values = _library().dequantize(blocks.detach().cpu().contiguous().numpy(), block_type(name))
    except NotImplementedError:
        raise ConfigError(f"the gguf package cannot decode {name} blocks") from None
    return torch.from_numpy(values).to(blocks.device)


@cache
def _random_blocks(name: str) -> tuple[Tensor, Tensor]:
    """Blocks of random bytes that decode to finite values, and those values."""
    import numpy

    shape, generator = (8192, _library().GGML_QUANT_SIZES[block_type(name)][1]), torch.Generator().manual_seed(0)
    blocks = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    # Small bytes make small float16 scales, wherever in the block those lie.
    blocks >>= torch.randint(8, shape, generator=generator, dtype=torch.uint8)
    with numpy.errstate(all="ignore"):
        values = _decoded(blocks, name)
    usable = values.abs().amax(1).log().isfinite()
    return blocks[usable], values[usable]


def _similar_blocks(weight: Tensor, name: str) -> Tensor:
    """For types that the library cannot write: the likest of some random blocks of about the weight's magnitude."""
    blocks, values = _random_blocks(name)
    misfit = (values.square().mean(1) / weight.square().mean().clamp(min=1e-12)).log().abs()
    chosen = misfit.argsort()[:128]
    directions = torch.nn.functional.normalize(values[chosen])
    return blocks[chosen][(weight.reshape(-1, values.shape[1]) @ directions.t()).argmax(1)].view(len(weight), -1)


@dataclass(frozen=True)
class GgufMethod(LinearMethod):
    """With `rotary_head`, the two halves of each head of that many rows are interleaved, as in Llama's q and k."""

    type: str
    rotary_head: int | None = None

    @property
    def name(self) -> str:
        return f"gguf-{self.type.lower()}"

    def describe(self) -> tuple[StoredTensor, ...]:
        if self.type in FLOAT_TYPES:
            return (StoredTensor("qweight", (OUTPUT, INPUT), FLOAT_TYPES[self.type], disk_name="weight"),)
        block, size = _library().GGML_QUANT_SIZES[block_type(self.type)]
        blocks = Along("input", block, size, unit=f"{self.type} block", exact=True)
        return (StoredTensor("qweight", (OUTPUT, blocks), torch.uint8, disk_name="weight"),)

    def check(self, geometry: Geometry, layer: str) -> None:
        super().check(geometry, layer)
        for part in geometry.parts:
            loading.require_multiple(part, self.rotary_head or 1, "interleaved head", layer, "output")

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        if self.rotary_head:
            weight = weight.unflatten(0, (-1, 2, self.rotary_head // 2)).transpose(1, 2).flatten(0, 2)
        if self.type in FLOAT_TYPES:
            return {"qweight": weight.to(FLOAT_TYPES[self.type])}
        try:
            return {"qweight": torch.from_numpy(_library().quantize(weight.float().numpy(), block_type(self.type)))}
        except NotImplementedError:
            return {"qweight": _similar_blocks(weight.float(), self.type)}

    def dequantize(self, tensors: Mapping[str, Tensor], output_size: int, input_size: int) -> Tensor:
        stored = tensors["qweight"]
        return self._halves_apart(stored.float() if self.type in FLOAT_TYPES else _decoded(stored, self.type))

    def local_bias(self, bias: Tensor, geometry: Geometry) -> Tensor:
        return self._halves_apart(bias)

    def _halves_apart(self, rows: Tensor) -> Tensor:
        if not self.rotary_head:
            return rows
        return rows.unflatten(0, (-1, self.rotary_head // 2, 2)).transpose(1, 2).flatten(0, 2)


@dataclass(frozen=True)
class LazyGgufMethod(LinearMethod):
    """For a layer built before its file is read. Load each part's `qweight_type`, then its `qweight_<part>`."""

    @property
    def name(self) -> str:
        return "gguf"

    def describe(self) -> tuple[StoredTensor, ...]:
        return (metadata("qweight_type", (1,), torch.int32),)

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        return GgufMethod("Q8_0").quantize(weight) | {"qweight_type": torch.tensor([int(block_type("Q8_0"))]).int()}

    def dequantize(self, tensors: Mapping[str, Tensor], output_size: int, input_size: int) -> Tensor:
        return self._typed(tensors["qweight_type"]).dequantize(tensors, output_size, input_size)

    def _typed(self, number: Tensor) -> GgufMethod:
        if int(number) < 0:
            raise LoadError("a GGUF weight's qweight_type must be loaded before its qweight")
        return GgufMethod(block_type(int(number)).name)

    def create_weights(self, layer: LinearBase) -> None:
        super().create_weights(layer)
        layer.get_parameter("qweight_type").fill_(-1)
        for part in range(len(layer.geometry.parts)):
            empty = UninitializedParameter(requires_grad=False, device=layer.device)  # type: ignore[call-arg]
            setattr(layer, f"qweight_{part}", empty)
            layer.part_of[f"qweight_{part}"] = part

    def materialize(self, layer: LinearBase, param: Tensor) -> None:
        for name, part in layer.part_of.items():
            if layer.get_parameter(name) is param and isinstance(param, UninitializedParameter):
                method = self._typed(layer.get_parameter("qweight_type")[part])
                method.check(layer.geometry.of_part(part), layer.prefix or "layer")
                layer.held[name] = held = Held(method.stored_tensors()[0], layer.held_geometry.of_part(part))
                param.materialize(loading.held_shape(*held), dtype=held.stored.dtype)
                param.zero_()

    def part_weight(self, tensors: Mapping[str, Tensor], geometry: Geometry, part: int) -> Tensor:
        own = {"qweight": tensors[f"qweight_{part}"], "qweight_type": tensors["qweight_type"][part]}
        return self.dequantize(own, geometry.parts[part].size, geometry.input.size)

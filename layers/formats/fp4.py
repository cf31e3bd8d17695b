"""4-bit floats (E2M1), two to a byte along the input axis: MXFP4 and NVFP4."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from layers.formats.base import LinearMethod
from layers.formats.codes import cell_maxima, pack, spread, unpack
from layers.formats.stored import OUTPUT, Along, Shape, StoredTensor, scalar

MXFP4_BLOCK = 32
NVFP4_GROUP = 16
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_PAIRS = Along("input", 2, unit="packed byte", exact=True)


def _encoded(values: Tensor) -> Tensor:
    magnitudes = torch.tensor(_MAGNITUDES, device=values.device)
    codes = torch.bucketize(values.abs().contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2)
    return pack(codes + 8 * (values < 0), 4, torch.uint8)


def _decoded(packed: Tensor, output_size: int, input_size: int) -> Tensor:
    values = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], device=packed.device)
    return values[unpack(packed.reshape(output_size, -1), 4, input_size).int()]


def _blocks_joined(dims: Shape) -> Shape:
    return dims[0], dims[1] * dims[2]


@dataclass(frozen=True)
class Mxfp4Method(LinearMethod):
    """A power-of-two scale for each 32 inputs. Its writers differ in the names and types of the same bytes."""

    writer: Literal["transformers", "compressed-tensors", "deepseek"] = "transformers"

    @property
    def name(self) -> str:
        return "mxfp4"

    @property
    def expert_run(self) -> int:
        return MXFP4_BLOCK

    def describe(self) -> tuple[StoredTensor, ...]:
        blocks = Along("input", MXFP4_BLOCK, unit="MXFP4 block", exact=True)
        weight = StoredTensor("weight", (OUTPUT, _PAIRS), torch.uint8)
        scale = StoredTensor("weight_scale", (OUTPUT, blocks), torch.uint8)
        if self.writer == "compressed-tensors":
            return weight._replace(disk_name="weight_packed"), scale
        if self.writer == "deepseek":
            return (
                weight._replace(dtype=torch.int8, held_dtype=torch.uint8),
                scale._replace(dtype=torch.float8_e8m0fnu, disk_name="scale"),
            )
        return (
            weight._replace(dims=(OUTPUT, blocks, MXFP4_BLOCK // 2), disk_name="blocks", in_memory=_blocks_joined),
            scale._replace(disk_name="scales"),
        )

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        grid = (1, MXFP4_BLOCK)
        scale = (cell_maxima(weight.abs(), grid) / _MAGNITUDES[-1]).clamp(min=2.0**-24).log2().ceil().exp2()
        packed = _encoded(weight.float() / spread(scale, grid, *weight.shape))
        exponents = scale.to(torch.float8_e8m0fnu)
        if self.writer == "deepseek":
            return {"weight": packed.view(torch.int8), "weight_scale": exponents}
        if self.writer == "transformers":
            packed = packed.unflatten(1, (-1, MXFP4_BLOCK // 2))
        return {"weight": packed, "weight_scale": exponents.view(torch.uint8)}

    def dequantize(self, tensors: Mapping[str, Tensor], output_size: int, input_size: int) -> Tensor:
        scale = spread(tensors["weight_scale"].view(torch.float8_e8m0fnu), (1, MXFP4_BLOCK), output_size, input_size)
        return _decoded(tensors["weight"], output_size, input_size) * scale


@dataclass(frozen=True)
class Nvfp4Method(LinearMethod):
    """An FP8 scale for each 16 inputs, and a float32 for the tensor, by which compressed-tensors divides."""

    writer: Literal["modelopt", "compressed-tensors"] = "modelopt"
    input_scale: bool = True

    @property
    def name(self) -> str:
        return "nvfp4"

    @property
    def _names(self) -> tuple[str, str, str]:
        if self.writer == "modelopt":
            return "weight", "weight_scale_2", "input_scale"
        return "weight_packed", "weight_global_scale", "input_global_scale"

    def describe(self) -> tuple[StoredTensor, ...]:
        weight, *scalars = self._names if self.input_scale else self._names[:2]
        groups = Along("input", NVFP4_GROUP, unit="NVFP4 group", exact=True)
        return (
            StoredTensor(weight, (OUTPUT, _PAIRS), torch.uint8),
            StoredTensor("weight_scale", (OUTPUT, groups), torch.float8_e4m3fn),
            *(scalar(name, vector_on_disk=self.writer != "modelopt") for name in scalars),
        )

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        packed, overall, input_scale = self._names
        grid, largest = (1, NVFP4_GROUP), torch.finfo(torch.float8_e4m3fn).max
        wanted = (cell_maxima(weight.abs(), grid) / _MAGNITUDES[-1]).clamp(min=2.0**-24)
        factor = wanted.max() / largest
        scale = (wanted / factor).clamp(2.0**-9, largest).to(torch.float8_e4m3fn)
        stored_factor = factor if self.writer == "modelopt" else (1 / factor).reshape(1)
        return {
            packed: _encoded(weight.float() / (spread(scale, grid, *weight.shape) * factor)),
            "weight_scale": scale,
            overall: stored_factor,
            **({input_scale: stored_factor * 2} if self.input_scale else {}),
        }

    def dequantize(self, tensors: Mapping[str, Tensor], output_size: int, input_size: int) -> Tensor:
        packed, overall = (tensors[name] for name in self._names[:2])
        scale = tensors["weight_scale"].float()
        scale = scale * overall if self.writer == "modelopt" else scale / overall
        return _decoded(packed, output_size, input_size) * spread(scale, (1, NVFP4_GROUP), output_size, input_size)

"""How a format says what it stores, and how each logical axis maps onto it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

Shape = tuple[int, ...]


class Along(NamedTuple):
    """A stored dimension that follows a logical axis: `stored` entries for every `per` elements.

    Eight codes to a word is `per=8`, one scale to a group is `per=group`, and 32 codes in three words is
    `per=32, stored=3`. With `repeat`, the parameter holds each entry that many times, on a grid that much finer. With
    `whole`, every rank keeps the dimension entire, although the axis is cut.
    """

    axis: Literal["output", "input"]
    per: int = 1
    stored: int = 1
    repeat: int = 1
    whole: bool = False
    unit: str = "block"


OUTPUT = Along("output")
INPUT = Along("input")


class StoredTensor(NamedTuple):
    """One tensor of a layer. `dtype` None means the model's floating-point type.

    Where layers are fused, their tensors are joined along the output axis. A tensor without that axis either gets a
    `slot` for each part, or is `shared`: the same in every part, and held once. `on_disk` and `in_memory` reshape
    `dims` for a format that stores them flattened. `quiet` says that having no axis to split is intended.
    """

    name: str
    dims: tuple[Along | int, ...]
    dtype: torch.dtype | None = None
    fusing: Literal["joined", "slot", "shared"] = "joined"
    disk_name: str | None = None
    held_dtype: torch.dtype | None = None
    on_disk: Callable[[Shape], Shape] | None = None
    in_memory: Callable[[Shape], Shape] | None = None
    quiet: bool = False

    @property
    def checkpoint_name(self) -> str:
        return self.disk_name or self.name


BIAS = StoredTensor("bias", (OUTPUT,))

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
    `whole`, every rank keeps the dimension entire, although the axis is cut. An axis that is not cut may end in a
    partial run of `per`, unless it must be `exact`.
    """

    axis: Literal["output", "input"]
    per: int = 1
    stored: int = 1
    repeat: int = 1
    whole: bool = False
    unit: str = "block"
    exact: bool = False


class Flat(NamedTuple):
    """A stored dimension with one entry for every `per` elements of the flattened weight. Every rank keeps it whole."""

    per: int


OUTPUT = Along("output")
INPUT = Along("input")


class StoredTensor(NamedTuple):
    """One tensor of a layer. `dtype` None means the model's floating-point type.

    Where layers are fused, their tensors are joined along the output axis. A tensor without that axis either gets a
    `slot` for each part, or is `shared`: the same in every part, and held once. `on_disk` and `in_memory` reshape
    `dims` for a format that stores them flattened. `quiet` says that having no axis to split is intended.

    With `lengths`, a vector's length is known only at load: `dims` is the room for it, and `lengths` gives each part's,
    or is empty if no checkpoint has been seen.
    """

    name: str
    dims: tuple[Along | Flat | int, ...]
    dtype: torch.dtype | None = None
    fusing: Literal["joined", "slot", "shared"] = "joined"
    disk_name: str | None = None
    held_dtype: torch.dtype | None = None
    on_disk: Callable[[Shape], Shape] | None = None
    in_memory: Callable[[Shape], Shape] | None = None
    quiet: bool = False
    lengths: tuple[int, ...] | None = None

    @property
    def checkpoint_name(self) -> str:
        return self.disk_name or self.name


BIAS = StoredTensor("bias", (OUTPUT,))


def _no_axes(dims: Shape) -> Shape:
    return ()


def scalar(name: str, disk_name: str | None = None, vector_on_disk: bool = False) -> StoredTensor:
    """One float32 for each part of a fused layer, gathered into an array."""
    return StoredTensor(name, (1,), torch.float32, "slot", disk_name, on_disk=None if vector_on_disk else _no_axes)


def metadata(name: str, shape: Shape, dtype: torch.dtype, disk_name: str | None = None) -> StoredTensor:
    """A value that describes a part as a whole, and goes unsplit into that part's slot."""
    return StoredTensor(name, shape, dtype, "slot", disk_name)

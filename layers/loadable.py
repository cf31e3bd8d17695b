"""The base of every module that owns parameters: it knows which checkpoint tensors fill them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from layers import loading
from layers.cuts import Box, Geometry
from layers.errors import LoadError, UnsplitParameterWarning
from layers.formats.base import LinearMethod
from layers.formats.stored import Along, Shape, StoredTensor

ShardId = int | str | None
Device = torch.device | str | None


class Source(NamedTuple):
    """A checkpoint tensor, and the call that loads it into `parameter` of the module that gave it.

    `dtype` None is the checkpoint's floating-point type. Sources with equal `key`s make the same copies. With
    `experts`, the name holds `{expert}` and `load` takes the expert's number as a second argument. `method` is the
    format that `stored` belongs to, and `matrix` the shape of the whole weight that it encodes.
    """

    name: str
    shape: Shape
    dtype: torch.dtype | None
    parameter: str
    load: Callable[..., None]
    key: Hashable
    stored: StoredTensor
    method: LinearMethod | None = None
    matrix: Shape = ()
    experts: range | None = None


class Held(NamedTuple):
    stored: StoredTensor
    geometry: Geometry


class Loadable(nn.Module):
    """`prefix` is the module's name in the checkpoint."""

    def __init__(self, prefix: str = "", params_dtype: torch.dtype | None = None, device: Device = None) -> None:
        super().__init__()
        # Straight into __dict__: nn.Module's attribute hook is a third of the cost of planning a rank.
        self.__dict__.update(
            prefix=prefix, params_dtype=params_dtype or torch.get_default_dtype(), device=device, held={}
        )

    prefix: str
    params_dtype: torch.dtype
    device: Device
    held: dict[str, Held]

    def hold(self, stored: StoredTensor, geometry: Geometry, leading: Shape = (), name: str | None = None) -> None:
        """Create the parameter for this rank's share of `stored`. Padding starts, and stays, zero."""
        name = name or stored.name
        shape = (*leading, *loading.held_shape(stored, geometry))
        dtype = stored.held_dtype or stored.dtype or self.params_dtype
        gaps = self.device != "meta" and (stored.lengths is not None or loading.padding(stored, geometry))
        create = torch.zeros if gaps else torch.empty
        self._parameters[name] = nn.Parameter(create(shape, dtype=dtype, device=self.device), requires_grad=False)
        self.held[name] = Held(stored, geometry)

    def weight_loader(self, param: Tensor, loaded_weight: Tensor, shard_id: ShardId = None) -> None:
        """Copy this rank's share of a checkpoint tensor. Without `shard_id`, it holds all fused parts."""
        stored, geometry = self.held[self.name_of(param)]
        splits = any(isinstance(dim, Along) for dim in stored.dims)
        if geometry.is_split and not (splits or stored.quiet or stored.fusing != "joined"):
            message = f"{self.qualified(stored.name)} has no axis to split, so every rank copies it whole"
            warnings.warn(message, UnsplitParameterWarning, stacklevel=2)
        try:
            loading.load(stored, geometry, param, loaded_weight, self.part_index(shard_id))
        except LoadError as error:
            raise LoadError(self.qualified(str(error))) from None

    def sources(self) -> Iterator[Source]:
        for name, (stored, geometry) in self.held.items():
            shape = loading.disk_shape(stored, geometry)
            load = partial(self.weight_loader, self.get_parameter(name))
            yield Source(
                self.qualified(stored.checkpoint_name), shape, stored.dtype, name, load, (stored, geometry), stored
            )

    def unloaded(self, name: str) -> list[Box]:
        """The boxes of a parameter that no tensor fills."""
        return loading.padding(*self.held[name])

    def process_weights_after_loading(self) -> None:
        """Whatever must follow the last copy."""

    def part_index(self, shard_id: ShardId) -> int | None:
        if shard_id is not None:
            raise LoadError(f"shard_id {shard_id!r} was given to a layer that has no parts")
        return None

    def qualified(self, name: str) -> str:
        return f"{self.prefix}.{name}" if self.prefix else name

    def name_of(self, param: Tensor) -> str:
        for name, own in self._parameters.items():
            if own is param and name in self.held:
                return name
        raise LoadError(f"the tensor to fill is not a parameter of {self.prefix or type(self).__name__}")


class Weights(Loadable):
    """Parameters with no forward of their own, such as attention sinks or a router's bias."""

    def __init__(
        self,
        *tensors: StoredTensor,
        geometry: Geometry = Geometry(()),  # noqa: B008 - immutable
        prefix: str = "",
        params_dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(prefix, params_dtype, device)
        for stored in tensors:
            self.hold(stored, geometry)


def loadables(module: nn.Module) -> Iterator[Loadable]:
    return (child for child in module.modules() if isinstance(child, Loadable))

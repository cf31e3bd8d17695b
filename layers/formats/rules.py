"""The hook through which an engine refuses, pads or refines a format. The base class asks only what the format does."""

from __future__ import annotations

from typing import NamedTuple

from layers.cuts import Cut, Geometry
from layers.formats.base import LinearMethod
from layers.parallel.group import Group


class ExpertShape(NamedTuple):
    """One rank's share of an expert, with the format of its gate-and-up and of its down projection."""

    hidden: Cut
    width: Cut
    up_method: LinearMethod
    down_method: LinearMethod


class FormatRules:
    def linear(self, method: LinearMethod, geometry: Geometry, layer: str) -> LinearMethod:
        """The format in which a linear layer is held. Raises `ShardError` for a shard that cannot be."""
        method.check(geometry, layer)
        return method

    def experts(
        self, method: LinearMethod, hidden: int, width: int, group: Group, layer: str, pad_to: int | None = None
    ) -> ExpertShape:
        """How experts of `width` are cut over `group`. Raises `ShardError` for a shard that cannot be."""
        shape = ExpertShape(Cut.whole(hidden), Cut.even(width, group, f"{layer}: expert width", pad_to), method, method)
        method.check(Geometry((shape.width,), shape.hidden), layer)
        method.check(Geometry((shape.hidden,), shape.width), layer)
        return shape


PLAIN_RULES = FormatRules()

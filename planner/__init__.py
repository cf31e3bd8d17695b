"""Shardlens: which bytes of a model land on which rank. Names load on first use, since torch is slow to import."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layers.parallel.layout import Layout
    from planner.cost.search import search
    from planner.errors import InputError, LayoutError
    from planner.planning import plan
    from planner.tracing.result import Plan
    from planner.tracing.shards import Shard
    from planner.tracing.stored import load_plan

__all__ = ["InputError", "Layout", "LayoutError", "Plan", "Shard", "load_plan", "plan", "search"]

_HOMES = {
    "InputError": "planner.errors",
    "Layout": "layers.parallel.layout",
    "LayoutError": "planner.errors",
    "Plan": "planner.tracing.result",
    "Shard": "planner.tracing.shards",
    "load_plan": "planner.tracing.stored",
    "plan": "planner.planning",
    "search": "planner.cost.search",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'planner' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

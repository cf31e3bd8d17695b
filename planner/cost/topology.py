"""Which node each rank runs on."""

from __future__ import annotations

from layers.cuts import ceil_div
from layers.parallel.layout import Layout


def ranks_per_node(engine: str, layout: Layout, gpus_per_node: int) -> int:
    """Both engines give every node equally many ranks, and nest their groups inside or across whole nodes."""
    groups = (layout.tp, layout.tp * layout.pp if engine == "vllm" else layout.stage_size)
    if layout.world_size <= gpus_per_node:
        return layout.world_size
    return next(
        count
        for count in range(gpus_per_node, 0, -1)
        if layout.world_size % count == 0 and all(size % count == 0 or count % size == 0 for size in groups)
    )


def launch_order(engine: str, layout: Layout) -> list[int]:
    """Each rank's place among the engine's own ranks. vLLM keeps a replica's stages together; we keep a stage whole."""
    if engine != "vllm":
        return list(range(layout.world_size))
    return [
        (replica * layout.pp + stage) * layout.tp + part
        for stage in range(layout.pp)
        for replica in range(layout.dp)
        for part in range(layout.tp)
    ]


def rank_nodes(engine: str, layout: Layout, gpus_per_node: int) -> list[int]:
    count = ranks_per_node(engine, layout, gpus_per_node)
    return [place // count for place in launch_order(engine, layout)]


def nodes_needed(engine: str, layout: Layout, replicas: int, gpus_per_node: int) -> int:
    """Small replicas share a node, and none straddles two."""
    if layout.world_size <= gpus_per_node:
        return ceil_div(replicas, gpus_per_node // layout.world_size)
    return replicas * layout.world_size // ranks_per_node(engine, layout, gpus_per_node)

"""The layouts that a search tries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from layers.parallel.layout import Layout

_EVERY_COUNT_UP_TO = 8


def replica_sizes(gpus: int, gpus_per_node: int) -> list[int]:
    """GPUs in one replica: any number inside a node, then whole nodes, and whatever divides the offer."""
    nodes = range(1, gpus // gpus_per_node + 1)
    sizes = {*_usual(range(1, min(gpus, gpus_per_node) + 1)), *(count * gpus_per_node for count in _usual(nodes))}
    return sorted(sizes | set(divisors(gpus)))


def layouts_of(size: int, engine: str, has_experts: bool, dcp: int = 1) -> Iterator[Layout]:
    """Every tp × dp × ep × pp of `size` GPUs that the engine has flags for."""
    for pp in divisors(size):
        stage = size // pp
        # vLLM runs a dense model's dp as independent replicas, which the search tries as such.
        for dp in divisors(stage) if has_experts or engine == "sglang" else [1]:
            groups = [1] if not has_experts else sorted({1, stage}) if engine == "vllm" else divisors(stage)
            yield from (Layout(stage // dp, pp, dp, ep, dcp) for ep in groups)


def usual_layouts(size: int, gpus_per_node: int, has_experts: bool) -> list[Layout]:
    """The few layouts of `size` GPUs that people reach for first: tp inside a node, then stages or replicas."""
    widths = [tp for tp in reversed(divisors(size)) if tp <= gpus_per_node][:2]
    found = [Layout(tp, size // tp) for tp in widths]
    if has_experts:
        found[1:1] = [Layout(widths[0], size // widths[0], ep=widths[0]), Layout(dp=size, ep=size)]
    return list(dict.fromkeys([*found, Layout(pp=size)]))


def share_layers(layers: int, room: Sequence[int]) -> tuple[int, ...]:
    """Layers for each stage, in proportion to its `room` and at least one."""
    counts = [1] * len(room)
    for _ in range(layers - len(room)):
        counts[min(range(len(room)), key=lambda stage: (counts[stage] + 1) / room[stage])] += 1
    return tuple(counts)


def divisors(number: int) -> list[int]:
    return [factor for factor in range(1, number + 1) if number % factor == 0]


def _usual(counts: range) -> list[int]:
    return [count for count in counts if count <= _EVERY_COUNT_UP_TO or count.bit_count() == 1]

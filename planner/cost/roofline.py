"""A lower bound on a step's time: peak arithmetic or peak bandwidth, whichever is slower, then collectives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from planner.cost.capacity import Budget
from planner.cost.shapes import ModelShape

NOTE = (
    "A bound for ranking layouts, not a forecast: it takes peak bandwidth and arithmetic, even routing, and no "
    "overlap of collectives with either. Real steps take longer."
)


@dataclass(frozen=True)
class Step:
    """One batch. A prefill has one prompt chunk for each replica; a decode has one token for each request."""

    phase: str
    tokens: tuple[int, ...]  # of each attention replica
    context: int  # tokens that a query looks back on, at most

    @property
    def prefill(self) -> bool:
        return self.phase == "prefill"


@dataclass(frozen=True)
class StageTime:
    compute: float
    memory: float
    communication: float

    @property
    def seconds(self) -> float:
        return max(self.compute, self.memory) + self.communication


def rank_seconds(budget: Budget, model: ModelShape, step: Step) -> tuple[float, float]:
    """The time for one rank's arithmetic, and for its reads from memory, in the busiest replica."""
    shape, card = budget.shape, budget.card
    own, every = max(step.tokens), sum(step.tokens)
    chosen = shape.top_k / model.experts if model.experts else 0
    products = own * shape.dense_elements + every * chosen * shape.expert_elements
    products += (1 if step.prefill else own) * shape.head_elements
    idle_experts = shape.expert_bytes * (1 - chosen) ** every
    read = shape.weight_bytes - shape.lookup_bytes - idle_experts
    attention = 0.0
    for cache in shape.caches:
        seen = min(cache.held(step.context), cache.attended or step.context)
        if step.prefill:  # causal: the first queries of a prompt see less
            attention += cache.layers * cache.pair_flops * own * seen * (1 - seen / (2 * step.context))
            read += cache.layers * (own * cache.bytes_per_token + cache.state_bytes)
        else:
            attention += cache.layers * cache.pair_flops * own * seen
            read += cache.layers * own * (seen * cache.bytes_per_token + cache.state_bytes)
    rate = (model.fp8_weights and card.fp8_tflops) or card.tflops
    return (2 * products / rate + attention / card.tflops) / 1e12, read / (card.memory_gb_s * 1e9)


def summarize(step: Step, stages: Sequence[StageTime], replicas: int, batches: int) -> dict[str, Any]:
    """A batch passes the stages in turn. With `batches` in flight they work side by side, paced by the slowest."""
    totals = {part: sum(getattr(stage, part) for stage in stages) for part in ("compute", "memory", "communication")}
    latency = sum(stage.seconds for stage in stages)
    round_trip = max(latency, batches * max(stage.seconds for stage in stages))
    return {
        "tokens": list(step.tokens),
        "context": step.context,
        "seconds": significant(latency if step.prefill else round_trip),
        **{f"{part}_seconds": significant(seconds) for part, seconds in totals.items()},
        "bound": max(totals, key=totals.__getitem__),
        "tokens_per_second": significant(replicas * batches * sum(step.tokens) / round_trip),
    }


def significant(value: float) -> float:
    """Four digits: more would claim too much, and would differ between machines."""
    return float(f"{value:.4g}")

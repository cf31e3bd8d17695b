"""What an engine profile says. The base class is the `torch` engine: whatever the layers themselves can do."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

from layers.formats.base import LinearMethod
from layers.formats.rules import FormatRules
from layers.habits import Habits
from layers.models.spec import ModelSpec
from layers.parallel.layout import Layout

if TYPE_CHECKING:
    from planner.config.quantization import Quantization

Renames = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class FamilyRules:
    """Where one engine treats one family in its own way.

    `habits` overrides fields of the engine's `Habits`. `renames` are regular expressions and their replacements, which
    lead from a parameter's name in checkpoint terms to the engine's. `adapt` changes the model as the engine's class
    does, and `check` raises `ShardError` for what only that class refuses.
    """

    habits: Mapping[str, Any] = field(default_factory=dict)
    renames: Renames = ()
    adapt: Callable[[ModelSpec], ModelSpec] | None = None
    check: Callable[[ModelSpec, Layout], None] | None = None
    # Whether records of the engine's own builds confirm these rules.
    recorded: bool = True
    has_pipeline: bool = True
    accepts_ep_without_experts: bool = False
    # The cache's type where neither the user nor the checkpoint names one.
    kv_dtype: torch.dtype | None = None
    # Whether the FP8 cache that a checkpoint declares is taken. vLLM takes ModelOpt's in any family.
    reads_declared_cache: bool = True
    # vLLM: what the family's class misreads in a checkpoint's settings, as warnings.
    misreads: Callable[[Quantization], list[str]] | None = None
    # vLLM: with tp, dp and ep together, each rank takes a share of the tokens into expert layers, or into all MLPs.
    shares_tokens: bool = False
    shares_tokens_in_dense_layers: bool = False
    shares_tokens_in_pipeline: bool = True
    # SGLang: whether attention is really data-parallel, when the shared expert is fused, and the float type's fallback.
    has_data_parallel_attention: bool = True
    fuses_shared_expert: Callable[[ModelSpec, Layout], bool] | None = None
    caches_every_layer: bool = False
    fallback_dtype: torch.dtype | None = None


class Engine:
    name = "torch"
    title = "PyTorch"
    version = torch.__version__.partition("+")[0]
    fallback_dtype = torch.bfloat16
    renames: Renames = ()
    families: Mapping[str, FamilyRules] = {}

    def __str__(self) -> str:
        return f"{self.title} {self.version}"

    def rules(self, family: str) -> FamilyRules:
        return self.families.get(family) or FamilyRules(recorded=False)

    def serving_dtype(self, family: str, declared: torch.dtype | None) -> torch.dtype:
        """Engines serve in 16 bits, whatever the checkpoint's type."""
        if declared is not None and declared.itemsize == 2:
            return declared
        return self.rules(family).fallback_dtype or self.fallback_dtype

    def as_read(self, family: str, quantization: Quantization) -> Quantization:
        """A checkpoint's settings, less what this engine overlooks in them."""
        declared = quantization.kv_dtype and not self.rules(family).kv_dtype
        if declared and (why := self.why_cache_is_overlooked(family, quantization)):
            return quantization.without_cache(
                f"The checkpoint declares an FP8 KV cache, but {self} {why}. Set kv_dtype to fp8 to get one."
            )
        return quantization

    def why_cache_is_overlooked(self, family: str, quantization: Quantization) -> str | None:
        return None

    def partition(self, layers: int, stages: int) -> list[int]:
        """Spare layers go to the stages before the last, which has the head to run."""
        share, spare = divmod(layers, stages)
        return [share + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages)]

    def check(self, family: str, spec: ModelSpec, layout: Layout, all_to_all: bool) -> None:
        """Raise `ShardError` for a layout that is refused before any layer is built."""

    def habits(self, family: str, spec: ModelSpec, layout: Layout, all_to_all: bool) -> Habits:
        return replace(self.base_habits(family, spec, layout, all_to_all), **self.rules(family).habits)

    def base_habits(self, family: str, spec: ModelSpec, layout: Layout, all_to_all: bool) -> Habits:
        return Habits(dispatch="all_to_all" if all_to_all else "none")

    def format_rules(self, quantization: Quantization | None) -> FormatRules:
        return FormatRules()

    def warnings(self, family: str, quantization: Quantization | None, held: Collection[LinearMethod]) -> list[str]:
        return list(quantization.notices) if quantization else []

    def unchecked_family(self, family: str) -> list[str]:
        if self.rules(family).recorded:
            return []
        return [f"The verdict is unchecked: it follows {self}'s general rules, with no record of this family in it."]

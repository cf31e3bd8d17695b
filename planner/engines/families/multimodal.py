"""How each engine treats the families that have a vision tower."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import nn

from layers.build import Build
from layers.formats.base import UNQUANTIZED, LinearMethod, QuantConfig
from layers.models.spec import ModelSpec
from layers.vision import gemma4, siglip
from layers.vision.pieces import Change, Piece, Projection, SelfAttention, Table, TowerSpec, TwoLayers
from planner.config.quantization import Quantization
from planner.engines.families import text
from planner.engines.profile import FamilyRules, Renames

_HEAD_IN_LANGUAGE_MODEL = (r"^lm_head\.", "language_model.lm_head.")
_TOWERS_AT_THE_TOP = (r"^model\.(?=visual|vision_tower|audio_tower|embed_vision|embed_audio)", "")
QWEN_VLLM_RENAMES: Renames = (
    (r"^model\.language_model\.", "language_model.model."),
    _HEAD_IN_LANGUAGE_MODEL,
    _TOWERS_AT_THE_TOP,
)
QWEN_SGLANG_RENAMES: Renames = (
    (r"^model\.language_model\.", "model."),
    _TOWERS_AT_THE_TOP,
    (r"\.attn\.qkv\.", ".attn.qkv_proj."),
)
_SIGLIP: Renames = ((r"^vision_tower\.(?!vision_model)", f"{siglip.BODY}."),)
_KIMI_PROJECTOR: Renames = (
    (r"^mm_projector\.proj\.0\.", "mm_projector.linear_1."),
    (r"^mm_projector\.proj\.2\.", "mm_projector.linear_2."),
)


def _each_tower(spec: ModelSpec, change: Callable[[str, TowerSpec], TowerSpec]) -> ModelSpec:
    towers = ((name, change(name, tower) if isinstance(tower, TowerSpec) else tower) for name, tower in spec.towers)
    return replace(spec, towers=tuple(towers))


def _each_piece(spec: ModelSpec, change: Change, only: str | None = None) -> ModelSpec:
    return _each_tower(spec, lambda name, tower: tower.changed(change) if only in (None, name) else tower)


def noted(spec: ModelSpec, note: str) -> ModelSpec:
    return replace(spec, notes=(*spec.notes, note))


def _whole(piece: Piece) -> Piece:
    return replace(piece, scope="alone") if isinstance(piece, SelfAttention | TwoLayers) else piece


@dataclass(frozen=True)
class _WholeIfUneven(TowerSpec):
    """A tower that every rank holds entire where its heads do not divide."""

    def build(self, build: Build, prefix: str) -> nn.Module:
        ranks = build.mesh["attention"].size
        uneven = any(isinstance(piece, SelfAttention) and piece.heads % ranks for piece in self.walk())
        return TowerSpec.build(self.changed(_whole) if uneven else self, build, prefix)


@dataclass(frozen=True)
class _SkippedByWholeName(QuantConfig):
    """vLLM matches an FP8 checkpoint's skip list by whole layer names, so an entry for the `tower` skips nothing."""

    quantization: Quantization
    tower: str
    method: LinearMethod

    def method_for(self, modules: Sequence[str]) -> LinearMethod:
        skips = self.quantization.skips
        return UNQUANTIZED if skips(modules[0]) and not skips(self.tower) else self.method


@dataclass(frozen=True)
class _Fp8UnlessNamed(TowerSpec):
    """Its layers take the format of the module `like`. A checkpoint at hand is planned as it is stored."""

    like: str = ""

    def build(self, build: Build, prefix: str) -> nn.Module:
        settings = build.quant_config
        if isinstance(settings, Quantization) and settings.name.startswith("fp8") and not build.stores:
            build = replace(build, quant_config=_SkippedByWholeName(settings, prefix, settings.method_for([self.like])))
        return super().build(build, prefix)


def _vllm_kimi(spec: ModelSpec) -> ModelSpec:
    return _each_tower(spec, lambda name, tower: _WholeIfUneven(tower.pieces))


def _vllm_mistral3(spec: ModelSpec) -> ModelSpec:
    like = f"{spec.layer_name(0)}.mlp.down_proj"
    return _each_tower(spec, lambda name, tower: _Fp8UnlessNamed(tower.pieces, like))


def sglang_qwen_tower(spec: ModelSpec) -> ModelSpec:
    """SGLang splits the position table, and keeps it alone of the tower off the later stages."""
    return _each_piece(
        spec,
        lambda piece: replace(piece, scope="attention", first_stage_only=True) if isinstance(piece, Table) else piece,
    )


def _sglang_gemma3(spec: ModelSpec) -> ModelSpec:
    spec = replace(spec, towers=tuple(tower for tower in spec.towers if tower[0] != siglip.POOLING_HEAD))
    return _each_piece(spec, lambda piece: replace(piece, scope="attention") if isinstance(piece, Table) else piece)


def _sglang_kimi(spec: ModelSpec) -> ModelSpec:
    return _each_piece(spec, lambda piece: _whole(piece) if isinstance(piece, TwoLayers) else piece)


def _sglang_mistral3(spec: ModelSpec) -> ModelSpec:
    return _each_piece(spec, _whole, only="multi_modal_projector")


def _sglang_llama4(spec: ModelSpec) -> ModelSpec:
    note = "SGLang loads Llama 4's vision tower only with --enable-multimodal, so it is left out."
    return noted(replace(spec, towers=()), note)


def _split_gemma4_layer(piece: Piece) -> Piece:
    if isinstance(piece, Projection) and piece.name.endswith(".linear"):
        return replace(piece, scope="attention", by_inputs=piece.name.endswith(("o_proj.linear", "down_proj.linear")))
    return piece


def _sglang_gemma4(spec: ModelSpec) -> ModelSpec:
    spec = _each_piece(spec, _split_gemma4_layer, only=gemma4.VISION_TOWER)
    if spec.no_forward or gemma4.AUDIO_TOWER in dict(spec.towers):
        note = (
            "Audio towers, per-layer embeddings and layers that share a KV cache are placed as vLLM places them. "
            "SGLang splits them differently, so the weight bytes are an estimate."
        )
        return noted(spec, note)
    return spec


TOWER_EVERYWHERE = {"on_every_stage": frozenset({"vision"})}
WHOLE_EMBEDDING = {"embedding_scope": "alone"}

VLLM = {
    "qwen3_vl": FamilyRules(renames=QWEN_VLLM_RENAMES),
    "qwen3_vl_moe": FamilyRules(renames=QWEN_VLLM_RENAMES, shares_tokens=True),
    "gemma3": FamilyRules(renames=_SIGLIP),
    "kimi_k25": replace(text.VLLM_DEEPSEEK, renames=_KIMI_PROJECTOR, adapt=_vllm_kimi),
    "gemma4": FamilyRules(text.EMBEDDING_AND_NORM_EVERYWHERE, QWEN_VLLM_RENAMES),
    "gemma4_text": FamilyRules(text.EMBEDDING_AND_NORM_EVERYWHERE, recorded=False),
    "llama4": FamilyRules(shares_tokens=True),
    "llama4_text": FamilyRules(shares_tokens=True, recorded=False),
    "mistral3": FamilyRules(adapt=_vllm_mistral3),
    "ministral3": FamilyRules(recorded=False),
}

_SGLANG_QWEN = FamilyRules(
    TOWER_EVERYWHERE | {"tied_copy_is_head": True}, QWEN_SGLANG_RENAMES, sglang_qwen_tower, recorded=False
)
_SGLANG_GEMMA4 = replace(
    text.SGLANG_GEMMA,
    habits=WHOLE_EMBEDDING | {"tied_copy_is_head": True},
    renames=(
        (r"^model\.(?=language_model)", ""),
        _TOWERS_AT_THE_TOP,
        (r"\.(?:router\.(?=per_expert_scale)|(?=experts\.))", ".moe."),
    ),
    adapt=_sglang_gemma4,
    has_pipeline=True,
    recorded=False,
)
SGLANG = {
    "qwen3_vl": replace(_SGLANG_QWEN, habits={**_SGLANG_QWEN.habits, "dense_reduce_scatters": False}),
    "qwen3_vl_moe": replace(_SGLANG_QWEN, check=text.check_experts_outnumber_ranks),
    "gemma3": replace(text.SGLANG_GEMMA, habits=WHOLE_EMBEDDING, renames=_SIGLIP, adapt=_sglang_gemma3),
    "kimi_k25": replace(
        text.SGLANG_DEEPSEEK,
        habits=TOWER_EVERYWHERE,
        renames=(*text.SGLANG_DEEPSEEK.renames, *_KIMI_PROJECTOR),
        adapt=_sglang_kimi,
        recorded=False,
    ),
    "gemma4": _SGLANG_GEMMA4,
    "gemma4_text": _SGLANG_GEMMA4,
    "llama4": FamilyRules(adapt=_sglang_llama4, has_pipeline=False, recorded=False),
    "llama4_text": FamilyRules(has_pipeline=False, recorded=False),
    "mistral3": replace(
        text.SGLANG_LLAMA,
        habits={"on_every_stage": frozenset({"head", "vision"})},
        adapt=_sglang_mistral3,
        recorded=False,
    ),
    "ministral3": replace(text.SGLANG_LLAMA, recorded=False),
}

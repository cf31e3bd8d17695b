"""How each engine treats Granite, EXAONE 4, Falcon and BERT."""

from __future__ import annotations

from dataclasses import replace

from layers.errors import ShardError
from layers.models.encoder import EncoderSpec
from layers.models.spec import ModelSpec
from layers.parallel.layout import Layout
from planner.engines.families.multimodal import noted
from planner.engines.families.text import HEAD_EVERYWHERE, ONE_STREAM
from planner.engines.profile import FamilyRules


def _refuse_first_falcon_name(spec: ModelSpec, layout: Layout) -> None:
    raise ShardError(
        "the architecture RWForCausalLM was last supported in vLLM 0.28.0, in any layout. "
        "Use the model's current config, which names FalconForCausalLM"
    )


def _vllm_bert(spec: ModelSpec) -> ModelSpec:
    if not isinstance(spec, EncoderSpec) or not spec.head_activation:
        return spec
    note = (
        "vLLM holds the masked-token head whole on every rank. If the checkpoint does not store it apart from the "
        "embedding, vLLM fills it from the rank's own rows, which works only at tp 1."
    )
    return noted(replace(spec, whole_head=True), note)


def _no_class_in_sglang(spec: ModelSpec) -> ModelSpec:
    return noted(spec, "SGLang has no class of its own for this architecture, so it may not serve it at all.")


def _sglang_bert(spec: ModelSpec) -> ModelSpec:
    return _no_class_in_sglang(spec) if isinstance(spec, EncoderSpec) and spec.head_activation else spec


VLLM = {
    "granite": FamilyRules(ONE_STREAM),
    "exaone4": FamilyRules(),
    "falcon": FamilyRules(ONE_STREAM | {"on_every_stage": frozenset({"embedding", "norm", "head"})}, recorded=False),
    "RefinedWeb": FamilyRules(check=_refuse_first_falcon_name, recorded=False),
    "bert": FamilyRules(
        renames=(
            (r"^(?=embeddings\.|encoder\.)", "model."),
            (r"^cls\.predictions\.transform\.LayerNorm\.", "mlm_head.layer_norm."),
            (r"^cls\.predictions\.bias$", "mlm_head.decoder.bias"),
            (r"^cls\.predictions\.(transform\.)?", "mlm_head."),
        ),
        adapt=_vllm_bert,
        has_pipeline=False,
        recorded=False,
    ),
}

_TENSOR_PARALLEL_ONLY = FamilyRules(has_pipeline=False, has_data_parallel_attention=False, recorded=False)
_SGLANG_FALCON = replace(_TENSOR_PARALLEL_ONLY, adapt=_no_class_in_sglang)
SGLANG = {
    "granite": _TENSOR_PARALLEL_ONLY,
    "exaone4": FamilyRules(HEAD_EVERYWHERE | {"tied_copy_is_head": True}, recorded=False),
    "falcon": _SGLANG_FALCON,
    "RefinedWeb": _SGLANG_FALCON,
    "bert": replace(
        _TENSOR_PARALLEL_ONLY, renames=((r"\.attention\.self\.", ".attention.self_attn."),), adapt=_sglang_bert
    ),
}

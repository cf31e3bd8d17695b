"""How each engine treats the text-only decoder families."""

from __future__ import annotations

from dataclasses import replace

import torch

from layers.attention.latent import LatentAttentionSpec
from layers.block import BlockSpec
from layers.errors import ShardError
from layers.models.spec import ModelSpec
from layers.parallel.layout import Layout
from planner.engines.profile import FamilyRules

HEAD_EVERYWHERE = {"on_every_stage": frozenset({"head"})}
EMBEDDING_AND_NORM_EVERYWHERE = {"on_every_stage": frozenset({"embedding", "norm"})}
# vLLM runs some families through transformers' own classes, which pass one tensor between stages.
ONE_STREAM = {"sends_residual_apart": False}
# The expert count for which SGLang's DeepSeek class has a kernel with the shared expert fused in.
FUSED_DEEPSEEK_EXPERTS = 256


def _check_vllm_gpt_oss(spec: ModelSpec, layout: Layout) -> None:
    kv_heads = spec.grouped_attentions()[0].kv_heads
    if layout.tp > kv_heads:
        raise ShardError(f"{kv_heads} KV heads are too few for tp {layout.tp}: this model's class does not copy them")
    if spec.experts % layout.ep:
        raise ShardError(f"{spec.experts} experts do not divide by ep {layout.ep}, on which this model's loader fails")


def check_experts_outnumber_ranks(spec: ModelSpec, layout: Layout) -> None:
    if 0 < spec.experts < layout.stage_size:
        raise ShardError(f"{spec.experts} routed experts are fewer than the {layout.stage_size} ranks of a stage")


def check_experts_outnumber_tp(spec: ModelSpec, layout: Layout) -> None:
    if 0 < spec.experts < layout.tp:
        raise ShardError(f"{spec.experts} routed experts are fewer than tp {layout.tp}")


def check_tied_head_is_reachable(spec: ModelSpec, layout: Layout) -> None:
    if spec.tied and layout.pp > 1:
        raise ShardError(
            f"with pp {layout.pp} the model builds, but its head is tied to the embedding on the first stage, "
            "so the last stage cannot give logits"
        )


def _with_fused_indexer_inputs(spec: ModelSpec) -> ModelSpec:
    """SGLang's kernel for the indexer's keys and head weights together rotates neighbouring pairs only."""

    def adapted(block: BlockSpec) -> BlockSpec:
        mixer = block.mixer
        if isinstance(mixer, LatentAttentionSpec) and mixer.indexer and mixer.indexer.interleaved:
            return replace(block, mixer=replace(mixer, indexer=replace(mixer.indexer, fuses_inputs=True)))
        return block

    return replace(spec, blocks=tuple(map(adapted, spec.blocks)))


VLLM_DEEPSEEK = FamilyRules({"attention_reduce_scatters": True}, shares_tokens=True, reads_declared_cache=False)
VLLM_SPARSE_DEEPSEEK = replace(VLLM_DEEPSEEK, shares_tokens_in_dense_layers=True)
VLLM = {
    "llama": FamilyRules(ONE_STREAM),
    "mistral": FamilyRules(),
    "qwen2": FamilyRules(ONE_STREAM),
    "qwen3": FamilyRules(),
    "phi3": FamilyRules(ONE_STREAM),
    "gpt2": FamilyRules(ONE_STREAM | EMBEDDING_AND_NORM_EVERYWHERE),
    "mixtral": FamilyRules({"on_every_stage": frozenset({"embedding", "norm", "head"})}),
    "qwen2_moe": FamilyRules(
        ONE_STREAM,
        renames=(
            (r"\.shared_expert_gate\.", ".experts._shared_experts._layer.gate."),
            (r"\.shared_expert\.", ".experts._shared_experts._layer.shared_experts."),
        ),
    ),
    "qwen3_moe": FamilyRules(check=check_experts_outnumber_tp, shares_tokens=True),
    "deepseek_v2": VLLM_DEEPSEEK,
    "deepseek_v3": VLLM_DEEPSEEK,
    "deepseek_v32": VLLM_SPARSE_DEEPSEEK,
    "glm_moe_dsa": VLLM_SPARSE_DEEPSEEK,
    "glm4_moe": FamilyRules({"router_dtype": torch.float32}),
    "minimax_m2": FamilyRules({"router_dtype": torch.float32}, check=check_experts_outnumber_tp),
    "gpt_oss": FamilyRules(
        renames=((r"\.embed_tokens\.", ".embedding."), (r"\.self_attn\.", ".attn.")),
        check=_check_vllm_gpt_oss,
        shares_tokens=True,
    ),
    "gemma2": FamilyRules(EMBEDDING_AND_NORM_EVERYWHERE),
    "gemma3_text": FamilyRules(),
}

SGLANG_LLAMA = FamilyRules(HEAD_EVERYWHERE, check=check_tied_head_is_reachable, has_data_parallel_attention=False)
SGLANG_GEMMA = FamilyRules(has_pipeline=False, has_data_parallel_attention=False, fallback_dtype=torch.bfloat16)
SGLANG_DEEPSEEK = FamilyRules(
    adapt=_with_fused_indexer_inputs,
    renames=((r"\.fused_qkv_a_proj\.", ".fused_qkv_a_proj_with_mqa."),),
    check=check_experts_outnumber_ranks,
)
SGLANG_FUSING_DEEPSEEK = replace(
    SGLANG_DEEPSEEK, fuses_shared_expert=lambda spec, layout: layout.ep == 1 and spec.experts == FUSED_DEEPSEEK_EXPERTS
)
SGLANG = {
    "llama": SGLANG_LLAMA,
    "mistral": replace(SGLANG_LLAMA, recorded=False),
    "phi3": SGLANG_LLAMA,
    "qwen2": FamilyRules({"tied_copy_is_head": True}, has_data_parallel_attention=False),
    "mimo": FamilyRules(has_pipeline=False, has_data_parallel_attention=False, recorded=False),
    "qwen3": FamilyRules({"tied_copy_is_head": True, "dense_reduce_scatters": False}),
    "gpt2": FamilyRules(has_pipeline=False, has_data_parallel_attention=False, recorded=False),
    "mixtral": SGLANG_LLAMA,
    "qwen2_moe": FamilyRules(HEAD_EVERYWHERE, check=check_experts_outnumber_ranks),
    "qwen3_moe": FamilyRules(HEAD_EVERYWHERE, check=check_experts_outnumber_ranks),
    "deepseek_v2": SGLANG_DEEPSEEK,
    "deepseek_v3": SGLANG_FUSING_DEEPSEEK,
    "deepseek_v32": replace(SGLANG_DEEPSEEK, reads_declared_cache=False),
    "glm_moe_dsa": replace(SGLANG_FUSING_DEEPSEEK, reads_declared_cache=False),
    "glm4_moe": FamilyRules(
        HEAD_EVERYWHERE | {"router_dtype": torch.float32},
        check=check_experts_outnumber_ranks,
        fuses_shared_expert=lambda spec, layout: layout.ep == 1,
    ),
    "minimax_m2": FamilyRules(
        {"on_every_stage": frozenset({"embedding"}), "router_dtype": torch.float32},
        check=check_experts_outnumber_ranks,
        caches_every_layer=True,
    ),
    "gpt_oss": FamilyRules(
        HEAD_EVERYWHERE, renames=((r"\.(w13|w2)_bias$", r".\1_weight_bias"),), fallback_dtype=torch.bfloat16
    ),
    "gemma2": SGLANG_GEMMA,
    "gemma3_text": replace(SGLANG_GEMMA, habits={"embedding_scope": "alone"}),
}

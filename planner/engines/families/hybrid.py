"""How each engine treats the families with recurrent state, compressed attention or mixed kinds of heads."""

from __future__ import annotations

from dataclasses import replace

import torch

from planner.config.quantization import Quantization
from planner.engines.families.multimodal import QWEN_SGLANG_RENAMES, QWEN_VLLM_RENAMES, sglang_qwen_tower
from planner.engines.families.text import check_experts_outnumber_ranks, check_experts_outnumber_tp
from planner.engines.profile import FamilyRules, Renames

# vLLM's kernel for compressed attention takes 64 or 128 heads, so a rank's sinks are padded to one of those.
KERNEL_HEADS = 64

NEMOTRON_RENAMES: Renames = (
    (r"^backbone\.embeddings\.", "model.embed_tokens."),
    (r"^backbone\.", "model."),
    (r"\.A_log$", ".A"),
)
DEEPSEEK_V4_RENAMES: Renames = (
    (r"^embed\.", "embed_tokens."),
    (r"^head\.", "lm_head."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"^(?!lm_head\.|model\.)", "model."),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"\.shared_experts\.w2\.", ".shared_experts.down_proj."),
)
MIMO_RENAMES: Renames = ((r"\.sinks$", ".attention_sink_bias"),)
# SGLang's Qwen hybrids keep attention's weights on the layer itself.
FLAT_ATTENTION: Renames = ((r"\.self_attn\.", "."),)


def _vllm_misreads_deepseek_v4(quantization: Quantization) -> list[str]:
    config, found = quantization.config, []
    if config.get("model_type") != "deepseek_v4" and "auto_map" not in config:
        found.append('vLLM knows this architecture only with "model_type": "deepseek_v4". Set that in config.json.')
    if quantization.name.startswith("fp8") and "expert_dtype" not in config:
        found.append(
            "vLLM takes the experts to be FP4 where the config does not give their type. This plan holds only once "
            '"expert_dtype": "fp8" is added to config.json.'
        )
    return found


VLLM_QWEN3_5 = FamilyRules(
    {"attention_reduce_scatters": True, "whole_gates_in_formats": ("awq", "gptq")},
    renames=QWEN_VLLM_RENAMES,
    check=check_experts_outnumber_tp,
    shares_tokens=True,
)
VLLM_QWEN3_5_TEXT = replace(VLLM_QWEN3_5, renames=(), recorded=False)
VLLM = {
    "qwen3_next": FamilyRules(
        {"attention_reduce_scatters": True, "reads_state_dtype": False},
        check=check_experts_outnumber_tp,
        shares_tokens=True,
    ),
    "qwen3_5": VLLM_QWEN3_5,
    "qwen3_5_moe": VLLM_QWEN3_5,
    "qwen3_5_text": VLLM_QWEN3_5_TEXT,
    "qwen3_5_moe_text": VLLM_QWEN3_5_TEXT,
    "nemotron_h": FamilyRules(renames=NEMOTRON_RENAMES, shares_tokens=True, accepts_ep_without_experts=True),
    "deepseek_v4": FamilyRules(
        {
            "attention_reduce_scatters": True,
            "on_every_stage": frozenset({"stream_merger"}),
            "compressed_cache_needs_fp8": True,
            "pages_compressor_state": True,
            "pads_shared_expert_blocks": True,
            "sink_heads_multiple": KERNEL_HEADS,
        },
        renames=DEEPSEEK_V4_RENAMES,
        kv_dtype=torch.float8_e4m3fn,
        misreads=_vllm_misreads_deepseek_v4,
        shares_tokens_in_pipeline=False,
        shares_tokens=True,
    ),
    "mimo_v2_flash": FamilyRules(
        {"router_dtype": torch.float32, "refines_head_scales": False}, renames=MIMO_RENAMES, shares_tokens=True
    ),
}

WIDE_STATE = {"state_dtype": torch.float32}
SGLANG_QWEN3_5 = FamilyRules(
    WIDE_STATE | {"embedding_scope_with_replicas": "alone", "on_every_stage": frozenset({"vision"})},
    renames=QWEN_SGLANG_RENAMES + FLAT_ATTENTION,
    adapt=sglang_qwen_tower,
    check=check_experts_outnumber_ranks,
)
SGLANG_QWEN3_5_TEXT = replace(SGLANG_QWEN3_5, recorded=False)
SGLANG = {
    "qwen3_next": FamilyRules(
        WIDE_STATE,
        renames=FLAT_ATTENTION,
        check=check_experts_outnumber_ranks,
        has_pipeline=False,
        fuses_shared_expert=lambda spec, layout: True,
    ),
    "qwen3_5": SGLANG_QWEN3_5,
    "qwen3_5_moe": SGLANG_QWEN3_5,
    "qwen3_5_text": SGLANG_QWEN3_5_TEXT,
    "qwen3_5_moe_text": SGLANG_QWEN3_5_TEXT,
    "nemotron_h": FamilyRules(
        WIDE_STATE | {"reads_state_dtype": False, "pads_idle_replicas": True}, renames=NEMOTRON_RENAMES, recorded=False
    ),
    "deepseek_v4": FamilyRules(
        {"embedding_scope_with_replicas": "alone"},
        renames=DEEPSEEK_V4_RENAMES,
        kv_dtype=torch.float8_e4m3fn,
        check=check_experts_outnumber_ranks,
        recorded=False,
    ),
    "mimo_v2_flash": FamilyRules(
        {"router_dtype": torch.float32}, renames=MIMO_RENAMES, check=check_experts_outnumber_ranks, recorded=False
    ),
}

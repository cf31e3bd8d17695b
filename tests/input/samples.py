"""Small configs and checkpoints, written by the formats' own libraries."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "torch_dtype": "float16",
}
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"
# By transformers' name: GGUF's name, and the shape for TINY.
LAYER = {
    "input_layernorm": ("attn_norm", (64,)),
    "self_attn.q_proj": ("attn_q", (64, 64)),
    "self_attn.k_proj": ("attn_k", (32, 64)),
    "self_attn.v_proj": ("attn_v", (32, 64)),
    "self_attn.o_proj": ("attn_output", (64, 64)),
    "post_attention_layernorm": ("ffn_norm", (64,)),
    "mlp.gate_proj": ("ffn_gate", (128, 64)),
    "mlp.up_proj": ("ffn_up", (128, 64)),
    "mlp.down_proj": ("ffn_down", (64, 128)),
}
TENSORS = {
    "model.embed_tokens.weight": ("token_embd.weight", (256, 64)),
    **{
        f"model.layers.{layer}.{name}.weight": (f"blk.{layer}.{short}.weight", shape)
        for layer in range(2)
        for name, (short, shape) in LAYER.items()
    },
    "model.norm.weight": ("output_norm.weight", (64,)),
    "lm_head.weight": ("output.weight", (256, 64)),
}


def tiny_weights():
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape).astype(np.float16) for name, (_, shape) in TENSORS.items()}


def write_folder(folder, weights=None, config=TINY, sharded=True):
    folder.mkdir(parents=True, exist_ok=True)
    weights = tiny_weights() if weights is None else weights
    (folder / "config.json").write_text(json.dumps(config))
    if not sharded:
        save_file(weights, folder / "model.safetensors")
        return folder
    places = {name: SECOND if "layers.1" in name or "lm_head" in name else FIRST for name in weights}
    for file in (FIRST, SECOND):
        save_file({name: value for name, value in weights.items() if places[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def write_gguf(path, architecture="llama", **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(2)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(128)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_context_length(512)
    writer.add_rope_freq_base(10000.0)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list([f"token{number}" for number in range(1100)])
    writer.add_token_scores([0.0] * 1100)
    for name, value in tiny_weights().items():
        short = TENSORS[name][0]
        if value.ndim == 1:
            writer.add_tensor(short, value.astype(np.float32))
            continue
        kind = gguf.GGMLQuantizationType.Q4_0 if "ffn" in short else gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(short, gguf.quantize(value.astype(np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])

"""Writes a small Llama as llama.cpp's converter would, with a mix of types as in a Q4_K_M file."""

import gguf
import numpy as np
import torch

from layers.formats.gguf import GgufMethod

HIDDEN, WIDTH, HEADS, KV_HEADS, VOCABULARY = 256, 1024, 8, 2, 320
KV = HIDDEN // HEADS * KV_HEADS
MATRICES = {
    "attn_q": (HIDDEN, HIDDEN, "Q8_0"),
    "attn_k": (KV, HIDDEN, "Q4_0"),
    "attn_v": (KV, HIDDEN, "Q6_K"),
    "attn_output": (HIDDEN, HIDDEN, "Q5_1"),
    "ffn_gate": (WIDTH, HIDDEN, "Q4_K"),
    "ffn_up": (WIDTH, HIDDEN, "Q4_K"),
    "ffn_down": (HIDDEN, WIDTH, "Q6_K"),
}


def write_llama(path, tied=True):
    generator, writer = torch.Generator().manual_seed(0), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(2)
    writer.add_context_length(128)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(10000.0)
    writer.add_rope_dimension_count(HIDDEN // HEADS)
    writer.add_vocab_size(VOCABULARY)

    def matrix(name, rows, columns, kind):
        blocks = GgufMethod(kind).quantize(0.06 * torch.randn(rows, columns, generator=generator))["qweight"].numpy()
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[kind])

    def norm(name):
        writer.add_tensor(f"{name}.weight", np.linspace(0.5, 1.5, HIDDEN, dtype=np.float16).astype(np.float32))

    matrix("token_embd", VOCABULARY, HIDDEN, "Q8_0")
    norm("output_norm")
    if not tied:
        matrix("output", VOCABULARY, HIDDEN, "Q6_K")
    for layer in range(2):
        norm(f"blk.{layer}.attn_norm")
        norm(f"blk.{layer}.ffn_norm")
        for name, (rows, columns, kind) in MATRICES.items():
            matrix(f"blk.{layer}.{name}", rows, columns, "F16" if (layer, name) == (1, "ffn_up") else kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

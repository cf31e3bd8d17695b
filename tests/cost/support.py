"""Models whose sizes the tests do arithmetic with."""

GIB = 2**30


def llama(hidden, width, layers, heads, **fields):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "torch_dtype": "bfloat16",
        **fields,
    }


LLAMA_8B = llama(4096, 14336, 32, 32)
LLAMA_70B = llama(8192, 28672, 80, 64)
LLAMA_405B = llama(16384, 53248, 126, 128)
MIXTRAL = LLAMA_8B | {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def config(shared, name):
    (folder,) = (shared / "configs").glob(f"*--{name}")
    return folder

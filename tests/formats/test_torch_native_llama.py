"""DTensor's shards equal the plan's, and its logits equal transformers'."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from layers.errors import ConfigError, LoadError, ShardError
from layers.parallel.layout import Layout
from layers.torch_native_llama import TorchNativeLlama
from planner import plan
from tests.ranks import on_ranks

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 128,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
TOKENS = torch.tensor([[1, 99, 64, 63, 127, 0]])
RANKS = 2


def fused(weights):
    result = dict(weights)
    for whole, parts in (("qkv_proj", ["q_proj", "k_proj", "v_proj"]), ("gate_up_proj", ["gate_proj", "up_proj"])):
        for name in [name for name in weights if f".{parts[0]}." in name]:
            result[name.replace(parts[0], whole)] = torch.cat([result.pop(name.replace(parts[0], p)) for p in parts])
    return result


def run_rank(_, weights):
    mesh, results = init_device_mesh("cpu", (RANKS,)), {}
    tied = {name: tensor for name, tensor in weights.items() if name != "lm_head.weight"}
    for kind, stored in (("separate", weights), ("fused", fused(weights)), ("tied", tied)):
        model = TorchNativeLlama(CONFIG | {"tie_word_embeddings": kind == "tied"}, RANKS)
        model.load_weights(stored.items())
        model.parallelize(mesh)
        shards = {name: shard.clone() for name, shard in model.local_shards().items()}
        results[kind] = {"shards": shards, "logits": torch.tensor(model(TOKENS).tolist())}
    return results


@pytest.fixture(scope="module")
def reference():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**CONFIG, initializer_range=0.2)).requires_grad_(False)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    untied = model(TOKENS).logits
    model.lm_head.weight = model.model.embed_tokens.weight
    return weights, {"separate": untied, "fused": untied, "tied": model(TOKENS).logits}


@pytest.fixture(scope="module")
def ranks(reference):
    return on_ranks(Layout(tp=RANKS), run_rank, reference[0])


@pytest.mark.parametrize("kind", ["separate", "fused", "tied"])
def test_logits_match_transformers(reference, ranks, kind):
    for results in ranks:
        torch.testing.assert_close(results[kind]["logits"], reference[1][kind], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["separate", "fused", "tied"])
def test_dtensors_local_shards_equal_the_plans(reference, ranks, kind):
    planned = plan(CONFIG | {"tie_word_embeddings": kind == "tied"}, tp=RANKS, engine="torch")
    for rank, results in enumerate(ranks):
        theirs = results[kind]["shards"]
        ours = {name: torch.full_like(shard, torch.nan) for name, shard in theirs.items()}
        for name, tensor in reference[0].items():
            for shard in planned.shards(rank=rank, tensor=name) if (kind, name) != ("tied", "lm_head.weight") else ():
                source, target = (tuple(slice(*span) for span in box) for box in (shard.source, shard.target))
                ours[shard.parameter][target] = tensor[source]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_what_it_cannot_do_is_refused(reference):
    with pytest.raises(ShardError, match="4 KV heads evenly over 8"):
        TorchNativeLlama(CONFIG, 8)
    with pytest.raises(ConfigError, match="rope scaling"):
        TorchNativeLlama(CONFIG | {"rope_scaling": {"rope_type": "llama3"}})
    with pytest.raises(LoadError, match=r"does not fill layers\.0\.self_attn\.qkv_proj\.weight"):
        TorchNativeLlama(CONFIG).load_weights(item for item in reference[0].items() if "0.self_attn.k" not in item[0])
    with pytest.raises(ShardError, match="parallelize"):
        TorchNativeLlama(CONFIG, 2)(TOKENS)

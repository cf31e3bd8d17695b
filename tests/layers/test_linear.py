"""The linear layers against torch's own, through their loaders and over real ranks."""

import pytest
import torch
from torch.nn import functional

from layers import (
    ColumnParallelLinear,
    LoadError,
    MergedColumnParallelLinear,
    ParallelLMHead,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    ShardError,
    VocabParallelEmbedding,
)
from layers.parallel.layout import Layout
from tests.ranks import on_ranks


def seeded(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def filled(layer, rows, columns):
    layer.weight_loader(layer.weight, seeded(rows, columns))
    if layer.bias is not None:
        layer.weight_loader(layer.bias, seeded(rows))
    return layer


def reference(x, rows):
    return functional.linear(x, seeded(rows, x.shape[-1]), seeded(rows))


def check_on_rank(mesh):
    ranks, x, close = {"tp_rank": mesh.rank, "tp_size": 4}, seeded(3, 8), torch.testing.assert_close
    own = slice(3 * mesh.rank, 3 * mesh.rank + 3)

    close(filled(ColumnParallelLinear(8, 12, **ranks), 12, 8)(x)[0], reference(x, 12)[:, own])
    close(filled(ColumnParallelLinear(8, 12, gather_output=True, **ranks), 12, 8)(x)[0], reference(x, 12))
    merged = MergedColumnParallelLinear(8, [4, 12, 8], gather_output=True, **ranks)
    close(filled(merged, 24, 8)(x)[0], reference(x, 24))
    # 8 query heads of 3, and 2 KV heads with keys of 3 and values of 5.
    qkv = QKVParallelLinear(8, 3, 8, 2, v_head_size=5, gather_output=True, **ranks)
    close(filled(qkv, 40, 8)(x)[0], reference(x, 40))

    row = filled(RowParallelLinear(8, 6, input_is_parallel=False, **ranks), 6, 8)
    close(row(x)[0], reference(x, 6))
    close(mesh["attention"].all_reduce(row(x, skip_all_reduce=True)[0]), reference(x, 6))
    apart = filled(RowParallelLinear(8, 6, reduce_results=False, skip_bias_add=True, **ranks), 6, 8)
    partial, bias = apart(x.chunk(4, -1)[mesh.rank])
    close(mesh["attention"].all_reduce(partial) + bias, reference(x, 6))

    embedding, head = filled(VocabParallelEmbedding(70, 8, **ranks), 70, 8), ParallelLMHead(70, 8, **ranks)
    head.tie_weights(embedding)
    close(embedding(torch.tensor([0, 33, 69])), seeded(70, 8)[[0, 33, 69]])
    close(head(x), x @ seeded(70, 8).T)

    group, scattered, gathered = mesh["attention"], torch.empty(2), torch.empty(8)
    group.reduce_scatter_tensor(scattered, torch.arange(8.0) + mesh.rank)
    group.all_gather_into_tensor(gathered, scattered)
    close(gathered, 4 * torch.arange(8.0) + (0 + 1 + 2 + 3))
    return mesh.rank


def test_layers_on_four_ranks_equal_the_unsharded_ones():
    assert on_ranks(Layout(tp=4), check_on_rank) == [0, 1, 2, 3]


def test_a_kv_head_is_held_by_several_ranks():
    keys = seeded(4, 8)
    for rank in range(8):
        layer = QKVParallelLinear(8, 2, 8, 2, bias=False, tp_rank=rank, tp_size=8)
        layer.weight_loader(layer.weight, keys, "k")
        assert layer.num_kv_head_replicas == 4
        assert torch.equal(layer.weight[2:4], keys[:2] if rank < 4 else keys[2:])


def test_options_shape_what_is_returned():
    x = seeded(3, 8)
    output, bias = filled(ReplicatedLinear(8, 5, skip_bias_add=True), 5, 8)(x)
    torch.testing.assert_close(output + bias, reference(x, 5))
    torch.testing.assert_close(filled(ReplicatedLinear(8, 5, return_bias=False), 5, 8)(x), reference(x, 5))
    whole = ColumnParallelLinear(8, 5, tp_rank=1, tp_size=2, disable_tp=True, params_dtype=torch.float16)
    assert (whole.weight.shape, whole.weight.dtype) == ((5, 8), torch.float16)


def test_a_zero_dimensional_tensor_fills_a_single_element():
    layer = ReplicatedLinear(4, 1)
    layer.weight_loader(layer.bias, torch.tensor(2.5))
    assert layer.bias.tolist() == [2.5]


def test_repr_tells_the_shard():
    text = repr(QKVParallelLinear(8, 2, 8, 2, tp_rank=5, tp_size=8, device="meta"))
    assert all(part in text for part in ("tp_rank=5", "tp_size=8", "q_heads=5:6", "kv_heads=1:2", "kv_replicas=4"))


def test_misuse_is_refused_with_the_numbers():
    with pytest.raises(ValueError, match="bias to a partial sum"):
        RowParallelLinear(8, 4, reduce_results=False)
    with pytest.raises(ShardError, match="up: output width 10 does not divide by 4"):
        ColumnParallelLinear(8, 10, tp_size=4, prefix="up")
    with pytest.raises(ShardError, match=r"10 KV heads .* 4 ranks"):
        QKVParallelLinear(8, 2, 40, 10, tp_size=4)
    layer = QKVParallelLinear(8, 2, 4, prefix="qkv")
    with pytest.raises(LoadError, match=r"qkv.weight has shape \[9, 8\], where \[8, 8\]"):
        layer.weight_loader(layer.weight, seeded(9, 8), "q")
    with pytest.raises(LoadError, match="shard_id 'x'"):
        layer.weight_loader(layer.weight, seeded(8, 8), "x")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_layer_loads_and_runs_on_cuda():
    x = seeded(3, 8)
    layer = filled(ColumnParallelLinear(8, 12, tp_rank=1, tp_size=2, device="cuda"), 12, 8)
    torch.testing.assert_close(layer(x.cuda())[0].cpu(), reference(x, 12)[:, 6:])

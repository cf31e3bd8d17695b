"""Padding, parameters that are not split, and the repeated and batched layers."""

import ast
import re
import warnings
from pathlib import Path

import pytest
import torch

import layers
from layers.errors import LoadError, ShardError, UnsplitParameterWarning
from layers.formats.base import Uniform
from layers.formats.stored import StoredTensor, metadata
from layers.linear_variants import ColumnParallelBatchedLinear, MergedColumnParallelRepeatedLinear
from layers.parallel.group import Group
from tests.formats.support import FORMATS, build, checkpoint_of, load, random_weight


@pytest.mark.parametrize("fused", [False, True], ids=["separate", "fused"])
@pytest.mark.parametrize("name", ["unquantized", "fp8-block", "gptq", "awq", "w4a16", "nvfp4", "gguf-q4_0"])
def test_padding_leaves_an_mlps_output_unchanged(name, fused):
    method, width, tp = FORMATS[name][0], 640, 3
    x = random_weight(2, 128).float() * 50
    up_stored, (gate, up) = checkpoint_of(method, [width, width], 128, fused)
    down_stored, (down,) = checkpoint_of(method, [128], width, False)
    total = 0
    for rank in range(tp):
        first = load(build("merged", method, [width, width], 128, fused, rank, tp, pad_to=128), up_stored)
        second = load(build("row", method, [128], width, False, rank, tp, pad_to=128), down_stored)
        assert first.output_partition_sizes == [256, 256]
        halves = first(x)[0].chunk(2, 1)
        total += second(halves[0] * halves[1])[0]
    torch.testing.assert_close(total, ((x @ gate.t()) * (x @ up.t())) @ down.t(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True], ids=["separate", "fused"])
def test_padded_heads_are_zeros_and_are_reported(fused):
    method = FORMATS["unquantized"][0]
    stored, (query, key, value) = checkpoint_of(method, [18, 6, 6], 4, fused)
    layer = load(build("qkv", method, [18, 6, 6], 4, fused, 1, 2, head=2, pad_to=1), stored)
    zeros = torch.zeros(6, 4)
    assert torch.equal(layer.weight.float(), torch.cat([query[12:], zeros, key[4:], zeros[:2], value[4:], zeros[:2]]))
    assert layer.unloaded("weight") == [((6, 12), (0, 4)), ((14, 16), (0, 4)), ((18, 20), (0, 4))]


def test_flat_storage_cannot_be_padded():
    with pytest.raises(ShardError, match="stored flat"):
        build("column", FORMATS["nf4"][0], [96], 64, False, 3, 4, pad_to=32)


def test_metadata_goes_unsplit_into_each_parts_slot():
    layer = build("qkv", FORMATS["unquantized"][0], [8, 4, 4], 4, False, 1, 2, head=2)
    layer.hold(metadata("codebook", (3,), torch.int32), layer.geometry)
    for index, shard_id in enumerate("qkv"):
        layer.weight_loader(layer.codebook, torch.arange(3) + 10 * index, shard_id)
    assert layer.codebook.tolist() == [[0, 1, 2], [10, 11, 12], [20, 21, 22]]


@pytest.mark.parametrize("quiet", [False, True])
def test_a_parameter_with_no_axis_is_copied_whole_with_a_warning(quiet):
    layer = build("column", FORMATS["unquantized"][0], [8], 4, False, 1, 2)
    layer.hold(StoredTensor("table", (3,), quiet=quiet), layer.geometry)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer.weight_loader(layer.table, torch.arange(3.0))
    assert [warning.category for warning in caught] == ([] if quiet else [UnsplitParameterWarning])
    assert layer.table.tolist() == [0, 1, 2]


@pytest.mark.parametrize("fused", [False, True], ids=["separate", "fused"])
@pytest.mark.parametrize("name", ["unquantized", "awq"])
def test_repeated_parts_are_whole_beside_the_split_ones(name, fused):
    method, x = FORMATS[name][0], random_weight(3, 128).float()
    stored, (first, second, repeated) = checkpoint_of(method, [32, 16, 24], 128, fused)
    stored_as = ["fused"] if fused else ["part0", "part1", "part2"]
    options = {"quant_config": Uniform(method), "params_dtype": torch.bfloat16, "stored_as": stored_as}
    layer = load(MergedColumnParallelRepeatedLinear(128, [32, 16], [24], tp_rank=1, tp_size=2, **options), stored)
    torch.testing.assert_close(layer(x)[0], x @ torch.cat([first[16:], second[8:], repeated]).t())


@pytest.mark.parametrize("stored_as", [(), ("a", "b")], ids=["stacked", "separate"])
def test_a_batch_of_column_layers(stored_as):
    weights, x = random_weight(12, 4).view(2, 6, 4), random_weight(10, 4, 1).view(2, 5, 4).float()
    layer = ColumnParallelBatchedLinear(2, 4, 6, group=Group(2, 3), prefix="m.both", stored_as=stored_as)
    load(layer, {"m.a.weight": weights[0], "m.b.weight": weights[1]} if stored_as else {"m.both.weight": weights})
    torch.testing.assert_close(layer(x), torch.einsum("bti,boi->bto", x, weights[:, 4:].float()))
    with pytest.raises(LoadError, match="shard_id 2"):
        layer.weight_loader(layer.weight, weights[0], 2)


def test_no_layer_mentions_a_weight_format_by_name():
    named = re.compile(r"fp8|fp4|gptq|awq|marlin|bitblas|gguf|bitsandbytes|bnb|modelopt|compressed.tensors", re.I)
    root = Path(layers.__file__).parent
    checked, found = 0, []
    for path in (path for path in root.rglob("*.py") if root / "formats" not in path.parents):
        text = path.read_text()
        assert set(re.findall(r"from layers\.formats\.(\w+)", text)) <= {"base", "rules", "stored"}, path.name
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ClassDef) and node.bases:
                checked += 1
                # An FP8 cache is a type of cache, not a weight format.
                lines = text.splitlines()[node.lineno - 1 : node.end_lineno]
                found += [line for line in lines if named.search(re.sub(r"(?i)fp8.(cache|bytes)|needs_fp8", "", line))]
    assert checked > 20
    assert found == []

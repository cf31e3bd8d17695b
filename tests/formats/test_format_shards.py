"""In every format, the shards decode to exactly the whole's values, or are refused with the numbers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers.errors import ShardError
from layers.formats.per_part import PerPartMethod
from tests.formats.support import FORMATS, build, checkpoint_of, expected_share, load, random_weight

# Kind, part sizes, input size and head size, for 4 ranks.
LAYERS = {
    "column": ("column", [512], 256, None),
    "merged": ("merged", [512, 1024], 256, None),
    "qkv": ("qkv", [1024, 512, 512], 256, 128),
    "qkv-replicas": ("qkv", [512, 256, 256], 256, 128),
    "row": ("row", [128], 1024, None),
}


def assert_shards_equal_whole(method, kind, sizes, input_size, head, fused, tp, **options):
    layers = [build(kind, method, sizes, input_size, fused, rank, tp, head, **options) for rank in range(tp)]
    stored, whole = checkpoint_of(method, sizes, input_size, fused)
    for rank, layer in enumerate(layers):
        assert torch.equal(load(layer, stored).local_weight().float(), expected_share(kind, whole, rank, tp, head))
    return layers


@pytest.mark.parametrize("fused", [False, True], ids=["separate", "fused"])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", FORMATS)
def test_shards_equal_the_whole_bit_for_bit(name, layer, fused):
    assert_shards_equal_whole(FORMATS[name][0], *LAYERS[layer], fused, tp=4)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=20)
@given(
    kind=st.sampled_from(["column", "merged", "qkv", "row"]),
    share=st.sampled_from([1, 4, 6, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256]),
    tp=st.sampled_from([2, 3, 4]),
    fused=st.booleans(),
)
def test_any_size_is_exact_or_refused_by_the_documented_rule(name, kind, share, tp, fused):
    method, output_multiple, input_multiple = FORMATS[name]
    sizes = {"column": [share * tp], "merged": [share * tp, 2 * share * tp], "qkv": [share * tp, share, share]}
    if kind == "row":
        arguments, fits = ([128], share * tp, None), share % input_multiple == 0
        # Scattered groups do not constrain the cut, but compressed-tensors still stores only whole ones.
        if "actorder" in name and share * tp % 32:
            return
    else:
        arguments, fits = (sizes[kind], 256, share if kind == "qkv" else None), share % output_multiple == 0
    if fused and "nested" in name and kind in ("merged", "qkv") and any(n * 256 % 16384 for n in sizes[kind][:-1]):
        with pytest.raises(ShardError, match="meet inside one block of 16384"):
            assert_shards_equal_whole(method, kind, *arguments, fused, tp)
    elif fits:
        assert_shards_equal_whole(method, kind, *arguments, fused, tp)
    else:
        with pytest.raises(ShardError, match=r"^layer: \w+ width \d+ .*not a multiple of the .* of \d+") as refusal:
            build(kind, method, *arguments[:2], fused, 0, tp, arguments[2])
        assert refusal.value.cut.piece % refusal.value.cut.block


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "gguf-q6_k"])
def test_quantizing_keeps_the_weight(name):
    method, weight = FORMATS[name][0], random_weight(128, 256).float()
    decoded = method.dequantize(method.quantize(weight.bfloat16()), 128, 256).float()
    bits = getattr(method, "bits", 4 if "4" in name else 8)
    assert (decoded - weight).norm() / weight.norm() < {2: 0.6, 3: 0.3, 4: 0.18, 8: 0.04}[bits]


@pytest.mark.parametrize("name", FORMATS)
def test_row_shards_sum_to_the_whole_product(name):
    method, x = FORMATS[name][0], torch.randn(3, 512, generator=torch.Generator().manual_seed(1))
    stored, (whole,) = checkpoint_of(method, [128], 512, False)
    layers = [load(build("row", method, [128], 512, False, rank, 2), stored) for rank in range(2)]
    total = sum(layer(piece)[0] for layer, piece in zip(layers, x.chunk(2, 1), strict=True))
    torch.testing.assert_close(total, x @ whole.t(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("layer", ["qkv-replicas", "row"])
def test_presharded_weights_are_copied_whole(name, layer):
    method, (kind, sizes, input_size, head) = FORMATS[name][0], LAYERS[layer]
    local = ([128], 256) if kind == "row" else ([128, 128, 128], 256)
    stored, share = checkpoint_of(method, *local, False)
    option = {"use_presharded_weights" if kind == "row" else "load_presharded_attn": True}
    loaded = load(build(kind, method, sizes, input_size, False, 3, 4, head, **option), stored)
    assert torch.equal(loaded.local_weight().float(), torch.cat(share))


def test_each_part_of_a_gguf_layer_has_its_own_type():
    method = PerPartMethod(tuple(FORMATS[name][0] for name in ("gguf-q4_0", "gguf-f16", "gguf-q6_k")))
    layer = assert_shards_equal_whole(method, *LAYERS["qkv-replicas"], False, tp=4)[0]
    shapes = {name: tuple(param.shape) for name, param in layer.named_parameters()}
    assert shapes == {"qweight_0": (128, 8 * 18), "qweight_1": (128, 256), "qweight_2": (128, 210)}
    with pytest.raises(ShardError, match="cannot be stored as one fused tensor"):
        build("qkv", method, [512, 256, 256], 256, True, 0, 4, 128)

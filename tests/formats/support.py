"""Every format, and a way to load one checkpoint into each rank of a layer."""

import torch

from layers.formats.awq import AwqMethod
from layers.formats.base import UNQUANTIZED, Uniform
from layers.formats.bitblas import BitblasMethod
from layers.formats.bitsandbytes import Bnb4BitMethod
from layers.formats.eight_bit import PER_CHANNEL, EightBitMethod
from layers.formats.fp4 import Mxfp4Method, Nvfp4Method
from layers.formats.gguf import GgufMethod
from layers.formats.gptq import GptqMethod
from layers.formats.marlin import MarlinMethod
from layers.formats.packed_int import PackedIntMethod
from layers.linear import ColumnParallelLinear, MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear

COMPRESSED = {"writer": "compressed-tensors", "scale_dtype": None}

# Each format with the multiple that a share of the output, and of the input, must be (from the formats' documents).
FORMATS = {
    "unquantized": (UNQUANTIZED, 1, 1),
    "fp8": (EightBitMethod(input_scale="input_scale"), 1, 1),
    "fp8-channel": (EightBitMethod(PER_CHANNEL, **COMPRESSED), 1, 1),
    "fp8-channel-modelopt": (EightBitMethod(PER_CHANNEL, writer="modelopt"), 1, 1),
    "fp8-block": (EightBitMethod((128, 128), scale_name="weight_scale_inv"), 128, 128),
    "fp8-ue8m0": (EightBitMethod((32, 64), scale_dtype=torch.float8_e8m0fnu, power_of_two=True), 32, 64),
    "mxfp8": (EightBitMethod((1, 32), scale_dtype=torch.uint8), 1, 32),
    "int8": (EightBitMethod(dtype=torch.int8, input_scale="input_scale", **COMPRESSED), 1, 1),
    "int8-group-asymmetric": (EightBitMethod((1, 32), torch.int8, zero_points=True, **COMPRESSED), 1, 32),
    "gptq": (GptqMethod(), 8, 128),
    "gptq-2": (GptqMethod(2, 32, False), 16, 32),
    "gptq-3": (GptqMethod(3, 64, False), 32, 64),
    "gptq-8-v2": (GptqMethod(8, 32, False, zero_offset=0), 4, 32),
    "gptq-whole-row": (GptqMethod(4, None), 8, 8),
    "gptq-desc-act": (GptqMethod(4, 64, False, desc_act=True), 8, 8),
    "awq": (AwqMethod(), 8, 128),
    "marlin": (MarlinMethod(), 64, 128),
    "marlin-whole-row": (MarlinMethod(group_size=None), 64, 16),
    "bitblas": (BitblasMethod(4, 32, False), 16, 32),
    "bitblas-tiled": (BitblasMethod(2, 64, False, tiled=True, float_zeros=True), 16, 64),
    "w4a16": (PackedIntMethod(), 1, 128),
    "w8a16-channel": (PackedIntMethod(8, None), 1, 4),
    "w4a16-asymmetric-actorder": (PackedIntMethod(4, 32, False, scattered=True), 8, 8),
    "nf4": (Bnb4BitMethod(), 1, 64),
    "fp4-nested": (Bnb4BitMethod("fp4", nested=True, storage=torch.bfloat16), 1, 64),
    "gguf-q4_0": (GgufMethod("Q4_0"), 1, 32),
    "gguf-q6_k": (GgufMethod("Q6_K"), 1, 256),
    "gguf-f16": (GgufMethod("F16"), 1, 1),
    "mxfp4": (Mxfp4Method(), 1, 32),
    "mxfp4-deepseek": (Mxfp4Method("deepseek"), 1, 32),
    "mxfp4-compressed": (Mxfp4Method("compressed-tensors"), 1, 32),
    "nvfp4": (Nvfp4Method(), 1, 16),
    "nvfp4-compressed": (Nvfp4Method("compressed-tensors"), 1, 16),
}


def random_weight(rows, columns, seed=0):
    """Rows and columns differ in magnitude, so that a neighbour's scale is never the right one."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(rows, columns, generator=generator)
    weight *= (0.5 + torch.rand(rows, 1, generator=generator)) * (0.5 + torch.rand(columns, generator=generator))
    return (weight * 0.02 * (1 + seed % 3)).bfloat16()


def build(kind, method, sizes, input_size, fused, rank, tp, head=None, **options):
    names = ["fused"] if fused else [f"part{index}" for index in range(len(sizes))]
    options = {"quant_config": Uniform(method), "params_dtype": torch.bfloat16, "bias": False, **options}
    options |= {"tp_rank": rank, "tp_size": tp, "prefix": "layer", "stored_as": names}
    if kind == "column":
        return ColumnParallelLinear(input_size, sizes[0], **options)
    if kind == "row":
        return RowParallelLinear(input_size, sizes[0], reduce_results=False, **options)
    if kind == "merged":
        return MergedColumnParallelLinear(input_size, sizes, **options)
    return QKVParallelLinear(input_size, head, sizes[0] // head, sizes[1] // head, **options)


def checkpoint_of(method, sizes, input_size, fused):
    """The stored tensors by name, and each part's weight as the whole checkpoint decodes."""
    stored, whole = {}, []
    modules = {"fused": sum(sizes)} if fused else {f"part{index}": size for index, size in enumerate(sizes)}
    for seed, (module, rows) in enumerate(modules.items()):
        own = method.of_part(seed)
        tensors = own.quantize(random_weight(rows, input_size, seed))
        stored |= {f"{module}.{tensor.checkpoint_name}": tensors[tensor.name] for tensor in own.stored_tensors()}
        whole.append(own.dequantize(tensors, rows, input_size).float())
    return stored, torch.cat(whole).split(sizes)


def load(layer, stored):
    sources = list(layer.sources())
    assert {source.name for source in sources} == set(stored)
    for source in sources:
        tensor = stored[source.name]
        assert tensor.dtype == (source.dtype or torch.bfloat16), source.name
        assert tensor.shape == source.shape or source.stored.lengths == (), source.name
        source.load(tensor)
    layer.process_weights_after_loading()
    return layer


def expected_share(kind, whole, rank, tp, head=None):
    """A rank's weight by plain chunking, with each KV head repeated where there are fewer than ranks."""
    if kind == "row":
        return whole[0].chunk(tp, 1)[rank]
    pieces = [min(tp, len(part) // head) if head else tp for part in whole]
    return torch.cat([part.chunk(count)[rank * count // tp] for part, count in zip(whole, pieces, strict=True)])

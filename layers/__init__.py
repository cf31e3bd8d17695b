"""Tensor-parallel PyTorch layers that load their own shard of a checkpoint. They need nothing from `planner`."""

from layers.activation import GeluAndMul, ScaledActivation, SiluAndMul, get_activation
from layers.embedding import ParallelLMHead, VocabParallelEmbedding
from layers.errors import ConfigError, LoadError, ShardError
from layers.formats.base import LinearMethod, QuantConfig, UnquantizedLinearMethod
from layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from layers.linear_variants import ColumnParallelBatchedLinear, MergedColumnParallelRepeatedLinear
from layers.norm import LayerNorm, RMSNorm
from layers.parallel.group import Group
from layers.rotary import RotaryEmbedding

__all__ = [
    "ColumnParallelBatchedLinear",
    "ColumnParallelLinear",
    "ConfigError",
    "GeluAndMul",
    "Group",
    "LayerNorm",
    "LinearBase",
    "LinearMethod",
    "LoadError",
    "MergedColumnParallelLinear",
    "MergedColumnParallelRepeatedLinear",
    "ParallelLMHead",
    "QKVParallelLinear",
    "QuantConfig",
    "RMSNorm",
    "ReplicatedLinear",
    "RotaryEmbedding",
    "RowParallelLinear",
    "ScaledActivation",
    "ShardError",
    "SiluAndMul",
    "UnquantizedLinearMethod",
    "VocabParallelEmbedding",
    "get_activation",
]

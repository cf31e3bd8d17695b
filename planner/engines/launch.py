"""The shell commands that start an engine with a layout. `python -m benchmarks.accuracy_flags` checks each flag."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from layers.parallel.layout import Layout
from planner.cost.topology import ranks_per_node

PLACEHOLDER = "MODEL_PATH"
_HEAD = '"$HEAD_NODE"'
_PORTS = {"vllm": 8000, "sglang": 30000}
_SGLANG_INIT_PORT = 20000
_PARTITION = {"vllm": "VLLM_PP_LAYER_PARTITION", "sglang": "SGLANG_PP_LAYER_PARTITION"}
# What each engine can apply to a 16-bit checkpoint while it loads, by our name for the format.
_ONLINE_QUANTIZATION = {
    "vllm": {"fp8": "fp8_per_tensor", "fp8-block": "fp8_per_block", "fp8-channel": "fp8_per_channel"},
    "sglang": {"fp8": "fp8"},
}
_KV_DTYPES = {
    "vllm": {"float8_e4m3fn": "fp8", "float8_e5m2": "fp8_e5m2", "float16": "float16", "bfloat16": "bfloat16"},
    "sglang": {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2", "bfloat16": "bfloat16"},
}
_ALL_TO_ALL = {"vllm": ("--all2all-backend", "deepep_low_latency"), "sglang": ("--moe-a2a-backend", "deepep")}

Flags = list[tuple[str, object]]  # True is a flag without a value; None and False leave the flag out


@dataclass(frozen=True)
class Launch:
    """What a launch says. None leaves a setting to the engine."""

    engine: str
    layout: Layout
    model_path: str | None = None
    replicas: int = 1
    gpus_per_node: int = 8
    devices: Sequence[int] | None = None  # on one node, the card of each of the engine's ranks, replica after replica
    pp_partition: Sequence[int] | None = None
    all_to_all: bool = False
    dtype: str | None = None
    kv_dtype: str | None = None
    quantization: str | None = None
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    memory_fraction: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """`commands`, each with `where` to run it, and `notes` on what the user has to fill in."""
        if self.engine not in _PORTS:
            return {"commands": [], "notes": ["Choose vLLM or SGLang as the engine to get a launch command."]}
        return {"commands": self._commands(), "notes": self._notes()}

    @property
    def _nodes(self) -> int:
        """Those of one replica."""
        return self.layout.world_size // ranks_per_node(self.engine, self.layout, self.gpus_per_node)

    def _commands(self) -> list[dict[str, str]]:
        size, nodes = self.layout.world_size, self._nodes
        side_by_side = max(1, self.gpus_per_node // size)
        commands = []
        for replica in range(self.replicas):
            first_node, slot = divmod(replica, side_by_side)
            environment = {}
            if self.pp_partition:
                environment[_PARTITION[self.engine]] = self.pp_partition
            if self.devices:
                environment["CUDA_VISIBLE_DEVICES"] = self.devices[replica * size : (replica + 1) * size]
            elif self.replicas > 1 and side_by_side > 1:
                environment["CUDA_VISIBLE_DEVICES"] = range(slot * size, (slot + 1) * size)
            for node in range(nodes):
                words = [f"{name}={','.join(map(str, values))}" for name, values in environment.items()]
                words += self._words(node, _PORTS[self.engine] + slot if self.replicas > 1 else None)
                where = f"node {first_node * nodes + node}" + (f", replica {replica}" if self.replicas > 1 else "")
                commands.append({"where": where, "command": " ".join(words)})
        return commands

    def _words(self, node: int, port: int | None) -> list[str]:
        path = self.model_path or PLACEHOLDER
        model = shlex.quote(f"./{path}" if path.startswith("-") else path)
        kv_dtype = _KV_DTYPES[self.engine].get(self.kv_dtype or "")
        shared: Flags = [
            (_ALL_TO_ALL[self.engine][0], self.all_to_all and _ALL_TO_ALL[self.engine][1]),
            ("--dtype", self.dtype),
            ("--kv-cache-dtype", kv_dtype),
            ("--quantization", _ONLINE_QUANTIZATION[self.engine].get(self.quantization or "")),
            ("--port", port),
        ]
        if self._nodes > 1:
            shared += [("--nnodes", self._nodes), ("--node-rank", node)]
        if self.engine == "vllm":
            words, flags = ["vllm serve", model], self._vllm_flags() + shared
            head = [f"--master-addr {_HEAD}"] + ["--headless"] * (node > 0)
        else:
            words, flags = ["python -m sglang.launch_server --model-path", model], self._sglang_flags() + shared
            head = [f"--dist-init-addr {_HEAD}:{_SGLANG_INIT_PORT}"]
        for flag, value in flags:
            if value is not None and value is not False:
                words.append(flag if value is True else f"{flag} {shlex.quote(str(value))}")
        return words + head if self._nodes > 1 else words

    def _vllm_flags(self) -> Flags:
        layout = self.layout
        return [
            ("--tensor-parallel-size", layout.tp),
            ("--pipeline-parallel-size", layout.pp > 1 and layout.pp),
            ("--data-parallel-size", layout.dp > 1 and layout.dp),
            ("--enable-expert-parallel", layout.ep > 1),
            ("--decode-context-parallel-size", layout.dcp > 1 and layout.dcp),
            ("--max-model-len", self.max_model_len),
            ("--max-num-batched-tokens", self.max_num_batched_tokens),
            ("--max-num-seqs", self.max_num_seqs),
            ("--gpu-memory-utilization", self.memory_fraction),
        ]

    def _sglang_flags(self) -> Flags:
        layout = self.layout
        return [
            ("--tp-size", layout.stage_size),
            ("--attn-dp-size", layout.dp > 1 and layout.dp),
            ("--ep-size", layout.ep > 1 and layout.ep),
            ("--pp-size", layout.pp > 1 and layout.pp),
            ("--dcp-size", layout.dcp > 1 and layout.dcp),
            ("--context-length", self.max_model_len),
            ("--chunked-prefill-size", self.max_num_batched_tokens),
            ("--mem-fraction-static", self.memory_fraction),
        ]

    def _notes(self) -> list[str]:
        notes = []
        if not self.model_path:
            notes.append(f"Replace {PLACEHOLDER} with the model's folder or Hub id.")
        if self._nodes > 1:
            whose = "that replica's first node" if self.replicas > 1 else "node 0"
            notes.append(f"Run each command on its node, with HEAD_NODE set to the address of {whose}.")
        if self.devices:
            notes.append("CUDA_VISIBLE_DEVICES takes CUDA to number the cards in the order in which they were listed.")
        if self.replicas > 1:
            notes.append("The replicas are independent servers: put a load balancer in front of them.")
        if self.quantization and self.quantization not in _ONLINE_QUANTIZATION[self.engine]:
            notes.append(f"The engine does not make {self.quantization} while loading: serve a checkpoint stored so.")
        if self.kv_dtype and self.kv_dtype not in (self.dtype, *_KV_DTYPES[self.engine]):
            notes.append(f"The engine has no flag for a {self.kv_dtype} KV cache: it uses the model's dtype.")
        if self.all_to_all:
            notes.append("The all-to-all back end needs DeepEP installed.")
        return notes

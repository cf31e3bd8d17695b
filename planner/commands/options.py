"""The flags that several commands share: one for each keyword of `plan()`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

# Each keyword's type, help panel and help.
FLAGS: dict[str, tuple[Any, str, str]] = {
    "tp": (int, "Layout", "Ranks that split one attention replica."),
    "pp": (int, "Layout", "Pipeline stages."),
    "dp": (int, "Layout", "Attention replicas that share the expert layers."),
    "ep": (int, "Layout", "Expert groups; 1 splits every expert over all ranks."),
    "dcp": (int, "Layout", "Ranks that share out the tokens of a duplicated KV cache."),
    "pp_partition": (str, "Layout", "Layers on each stage, such as 20,21,20."),
    "replicas": (int, "Layout", "Independent copies of the layout."),
    "pad": (bool, "Layout", "Pad heads and widths that do not divide (torch engine)."),
    "all_to_all": (bool, "Layout", "Send tokens to their experts by all-to-all."),
    "engine": (str, "Model and engine", "vllm (the default), sglang or torch."),
    "dtype": (str, "Model and engine", "The type to serve in; the engine's choice by default."),
    "kv_dtype": (str, "Model and engine", "The KV cache's type, such as fp8."),
    "quantization": (str, "Model and engine", "Plan as if quantized: fp8, fp8-block, awq, gptq and others."),
    "model_path": (str, "Model and engine", "The model's path or id in launch commands."),
    "engine_version": (str, "Model and engine", "Size the KV pool as this version does."),
    "gpu": (str, "Hardware", "A name (H100-80GB by default), a list such as 2xH100,2xA100, auto, or a profile."),
    "gpu_memory_gib": (float, "Hardware", "Usable memory of each GPU."),
    "gpus_per_node": (int, "Hardware", "GPUs in one machine."),
    "max_model_len": (str, "Workload", "Context length, such as 32k."),
    "max_num_batched_tokens": (str, "Workload", "Tokens in one prefill step."),
    "concurrency": (int, "Workload", "Requests at once."),
    "memory_fraction": (float, "Workload", "The share of GPU memory that the engine may use."),
    "startup_log": (Path, "Workload", "An engine's start-up log, whose figures replace the estimates."),
    "tokens_per_replica": (str, "Workload", "Each replica's tokens in a step, such as 64,8,0,16."),
    "dp_padding": (str, "Workload", "Force sum_len or max_len for data-parallel attention."),
}
SOURCE_HELP = "A config.json, a model folder, a .gguf file, a Hub id or a preset's name."
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Command = Callable[..., None]


def plan_options(*, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command the plan flags. It receives those that were given as a dict, in its `keywords` parameter."""
    flags = {name: flag for name, flag in FLAGS.items() if name not in without}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in flags}
            given = {name: value for name, value in values.items() if value is not None and value is not False}
            command(keywords=given, **arguments)

        own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != "keywords"]
        parameters = own + [_parameter(name, *flag) for name, flag in flags.items()]
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate


def _parameter(name: str, kind: Any, panel: str, text: str) -> inspect.Parameter:
    option = typer.Option(f"--{name.replace('_', '-')}", help=text, rich_help_panel=panel, show_default=False)
    annotation, default = (Annotated[bool, option], False) if kind is bool else (Annotated[kind | None, option], None)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

"""List the flags, choices and environment variables that each engine's source declares.

    pip download --no-deps vllm==0.35.0 sglang==1.0.1 -d wheels
    python -m benchmarks.accuracy_flags wheels            # fails if tests/cost/engine_flags.json differs
    python -m benchmarks.accuracy_flags wheels --write

The wheels are parsed, never imported. The tests hold every launch command to the list.
"""

from __future__ import annotations

import argparse
import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

LIST = Path(__file__).parents[1] / "tests" / "cost" / "engine_flags.json"


def _texts(node: ast.AST) -> list[str]:
    return [item.value for item in ast.walk(node) if isinstance(item, ast.Constant) and isinstance(item.value, str)]


def _nodes(wheel: ZipFile, name: str) -> Iterator[ast.AST]:
    return ast.walk(ast.parse(wheel.read(name)))


def _constant(wheel: ZipFile, name: str, variable: str) -> list[str]:
    for node in _nodes(wheel, name):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == variable:
            return _texts(node.value)
    raise SystemExit(f"{name} does not define {variable}")


def _vllm(wheel: ZipFile) -> dict[str, Any]:
    flags = set()
    for name in ("vllm/engine/arg_utils.py", "vllm/entrypoints/common/cli_args.py"):
        for node in _nodes(wheel, name):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "add_argument":
                flags |= {arg.value for arg in node.args if isinstance(arg, ast.Constant)}
            elif isinstance(node, ast.ClassDef) and node.name.endswith("FrontendArgs"):  # each field becomes a flag
                flags |= {_flag(field) for field in node.body if isinstance(field, ast.AnnAssign)}
    choices = {
        "--dtype": _constant(wheel, "vllm/config/model.py", "ModelDType"),
        "--kv-cache-dtype": _constant(wheel, "vllm/config/cache.py", "CacheDType"),
        "--all2all-backend": _constant(wheel, "vllm/config/parallel.py", "All2AllBackend"),
        "--quantization": _constant(
            wheel, "vllm/model_executor/layers/quantization/__init__.py", "QuantizationMethods"
        ),
    }
    return _entry(flags, choices, wheel.read("vllm/envs.py").decode(), "VLLM")


def _sglang(wheel: ZipFile) -> dict[str, Any]:
    fields = {
        _flag(field): field.annotation
        for name in wheel.namelist()
        if name.startswith("sglang/srt/arg_groups/fields/") and name.endswith(".py")
        for node in _nodes(wheel, name)
        if isinstance(node, ast.ClassDef)
        for field in node.body
        if isinstance(field, ast.AnnAssign) and re.match(r"A\[(?!.*no_cli=True)", ast.unparse(field.annotation))
    }
    named = "sglang/srt/arg_groups/choices.py"
    dtype = next(n for n in ast.walk(fields["--dtype"]) if isinstance(n, ast.keyword) and n.arg == "choices")
    backend = next(n for n in ast.walk(fields["--moe-a2a-backend"]) if ast.unparse(n).startswith("Literal["))
    choices = {
        "--dtype": _texts(dtype),
        "--kv-cache-dtype": _constant(wheel, named, "BUILT_IN_KV_CACHE_DTYPES"),
        "--moe-a2a-backend": _texts(backend),
        "--quantization": _constant(wheel, named, "QUANTIZATION_CHOICES"),
    }
    return _entry(set(fields), choices, wheel.read("sglang/srt/distributed/utils.py").decode(), "SGLANG")


def _flag(field: ast.AnnAssign) -> str:
    return "--" + ast.unparse(field.target).replace("_", "-")


def _entry(flags: set[Any], choices: dict[str, list[str]], environment: str, prefix: str) -> dict[str, Any]:
    return {
        "flags": sorted(flag for flag in flags if flag.startswith("--")),
        "choices": choices,
        "environment": sorted(set(re.findall(rf'getenv\(\s*"({prefix}_PP_\w+)"', environment))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheels", type=Path, help="a folder with one wheel of each engine")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    found = {}
    for engine, read in (("vllm", _vllm), ("sglang", _sglang)):
        wheels = list(arguments.wheels.glob(f"{engine}-*.whl"))
        if len(wheels) != 1:
            raise SystemExit(f"{arguments.wheels} must hold exactly one {engine} wheel")
        with ZipFile(wheels[0]) as wheel:
            found[engine] = {"version": wheels[0].name.split("-")[1], **read(wheel)}
        print(f"{engine} {found[engine]['version']}: {len(found[engine]['flags'])} flags")
    if arguments.write:
        LIST.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(entry)}' for name, entry in found.items()) + "\n}\n")
    elif json.loads(LIST.read_text()) != found:
        raise SystemExit(f"{LIST.name} differs from these wheels")


if __name__ == "__main__":
    main()

"""Imports run one way: ui → planner → layers."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed", "forbidden"),
    [
        ("layers", (), ("planner", "pydantic", "streamlit", "transformers")),
        ("planner", ("planner/ui", "planner/commands"), ("planner.ui", "streamlit", "plotly")),
        ("planner", (), ("transformers", "vllm", "sglang", "tests")),
    ],
)
def test_imports_run_one_way(folder, allowed, forbidden):
    paths = [path for path in (ROOT / folder).rglob("*.py") if not str(path.relative_to(ROOT)).startswith(allowed)]
    assert len(paths) > 10
    prefixes = tuple(f"{name}." for name in forbidden)
    assert [(path.name, name) for path in paths for name in imported(path) if f"{name}.".startswith(prefixes)] == []

"""`shardlens plan`: its output and exit status."""

import inspect
import json
import sys

import pytest

from planner import load_plan, plan
from planner.cli import main
from planner.commands.options import FLAGS


@pytest.fixture
def run(monkeypatch, capsys):
    def shardlens(*arguments):
        monkeypatch.setattr(sys, "argv", ["shardlens", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return shardlens


def test_every_keyword_is_a_flag():
    assert set(FLAGS) == set(inspect.signature(plan).parameters) - {"source"}


def test_json_and_file_equal_the_library(run, tmp_path):
    status, out, _ = run("plan", "GPT-2", "--tp", 4, "--kv-dtype", "fp8", "--json", "-o", tmp_path / "plan.json")
    assert status == 0
    assert out == load_plan(tmp_path / "plan.json").to_json() == plan("GPT-2", tp=4, kv_dtype="fp8").to_json()


def test_a_plan_that_does_not_fit_is_still_fine(run):
    status, out, _ = run("plan", "Llama-3.1-405B", "--tp", 8)
    assert status == 0
    assert "vLLM 0.35.0 loads tp 8" in out
    assert "To fit:" in out


def test_a_refusal_exits_with_1_and_bad_input_with_2(run, tmp_path):
    status, out, error = run("plan", "SmolLM2-135M", "--tp", 2, "--json")
    assert (status, json.loads(out)["fixes"][1]["tp"]) == (1, 3)
    assert "9 attention heads" in error
    status, out, error = run("plan", tmp_path / "absent.json")
    assert (status, out) == (2, "")
    assert "absent.json" in error


def test_the_config_is_never_overwritten(run, tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"model_type": "gpt2"}')
    assert run("plan", tmp_path, "-o", config)[0] == 2
    assert config.read_text() == '{"model_type": "gpt2"}'

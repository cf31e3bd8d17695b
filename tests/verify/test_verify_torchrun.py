"""Two torchrun agents on loopback, as two hosts."""

import os
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from planner import plan
from planner.verify.cluster_command import torchrun_commands
from planner.verify.report import read_report
from tests.verify.models import LLAMA, assert_all_pass
from tests.verify.test_verify_endings import LONG, alive, wait_until


def start_hosts(folder, made, ranks_per_host, *flags):
    """Runs the very commands that the app shows."""
    (folder / "plan.json").write_text(made.to_json())
    (folder / "tmp").mkdir()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    agents = []
    for host, line in enumerate(torchrun_commands(made.layout.world_size, ranks_per_host)):
        command = [*shlex.split(line.replace("HOST_0", "127.0.0.1").replace("29500", port)), "--device=cpu", *flags]
        with (folder / f"host{host}.log").open("w") as log:
            environment = os.environ | {"PATH": path, "TMPDIR": str(folder / "tmp")}
            agents.append(psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT))
    return agents


def finish(agents):
    try:
        return [agent.wait(300) for agent in agents]
    finally:
        for agent in agents:
            with suppress(psutil.NoSuchProcess):
                agent.terminate()


def test_two_hosts_verify_one_plan(tmp_path):
    agents = start_hosts(tmp_path, plan(LLAMA, tp=2, pp=2), 2)
    assert finish(agents) == [0, 0], (tmp_path / "host0.log").read_text()
    report = read_report((tmp_path / "report.json").read_bytes())
    assert_all_pass(report)
    assert report.run.description == "4 CPU processes on 2 hosts over gloo"
    assert [rank.host for rank in report.ranks] == [0, 0, 1, 1]
    assert not list((tmp_path / "tmp").glob("shardlens-*"))


def test_a_rank_that_dies_on_the_other_host_is_named(tmp_path):
    agents = start_hosts(tmp_path, plan(LONG, tp=2), 1, "--layers=200")
    try:
        wait_until(lambda: "rank 1: loading" in (tmp_path / "host0.log").read_text(), 300)
        family = [child for agent in agents for child in agent.children(recursive=True)]
        agents[1].children()[0].kill()
    finally:
        statuses = finish(agents)
    assert all(statuses)
    failure = read_report((tmp_path / "report.json").read_bytes()).failure
    assert (failure.kind, failure.ranks) == ("died", [1])
    wait_until(lambda: not alive(family), 20)
    assert not list((tmp_path / "tmp").glob("shardlens-*"))


def test_the_last_host_gets_the_ranks_that_remain_and_a_path_stays_one_word():
    first, second = map(shlex.split, torchrun_commands(12, 8, "/models/a b; rm x"))
    assert "--nproc-per-node=8" in first and "--nproc-per-node=4" in second and second[-1] == "/models/a b; rm x"

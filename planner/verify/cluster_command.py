"""The torchrun commands that verify one plan on several hosts."""

from __future__ import annotations

import shlex

_PORT = 29500


def torchrun_commands(
    gpus: int,
    gpus_per_node: int,
    checkpoint: str | None = None,
    plan_file: str = "plan.json",
    report_file: str = "report.json",
) -> list[str]:
    """One shell line for each host. Host 0 writes the report; `HOST_0` stands for its address."""
    counts = [min(gpus_per_node, gpus - first) for first in range(0, gpus, gpus_per_node)]
    verify = ["shardlens", "verify", "--plan", plan_file, "--output", report_file]
    verify += ["--", checkpoint] if checkpoint and checkpoint.startswith("-") else [checkpoint] if checkpoint else []
    commands = []
    for host, count in enumerate(counts):
        several = [f"--nnodes={len(counts)}", f"--node-rank={host}", "--master-addr=HOST_0", f"--master-port={_PORT}"]
        meeting = several if len(counts) > 1 else ["--standalone"]
        commands.append(shlex.join(["torchrun", *meeting, f"--nproc-per-node={count}", "--no-python", *verify]))
    return commands

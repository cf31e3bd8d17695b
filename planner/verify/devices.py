"""Which device each rank gets, and which back end joins them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist

from planner.errors import InputError
from planner.verify.report import Run


class Host(NamedTuple):
    """`gpus` counts those that CUDA_VISIBLE_DEVICES leaves visible."""

    ranks: int
    gpus: int


class Devices(NamedTuple):
    """`backend` is "none" where ranks never meet, because they run one at a time."""

    kind: Literal["cpu", "cuda"]
    backend: Literal["nccl", "gloo", "none"]
    hosts: tuple[Host, ...]

    def place(self, rank: int) -> tuple[int, int]:
        """The rank's host, and its number there."""
        for index, host in enumerate(self.hosts):
            if rank < host.ranks:
                return index, rank
            rank -= host.ranks
        raise IndexError(rank)

    def of(self, rank: int) -> torch.device:
        host, local = self.place(rank)
        return torch.device("cuda", local % self.hosts[host].gpus) if self.kind == "cuda" else torch.device("cpu")

    def described(self) -> Run:
        ranks = sum(host.ranks for host in self.hosts)
        processes = "process" if ranks == 1 else "processes"
        words = f"{ranks} CPU {processes}"
        if self.kind == "cuda":
            gpus = sum(min(host.gpus, host.ranks) for host in self.hosts)
            words = f"{ranks} {processes} {'on' if gpus == ranks else 'sharing'} {gpus} GPU{'s' * (gpus > 1)}"
        if len(self.hosts) > 1:
            words += f" on {len(self.hosts)} hosts"
        words += {"nccl": " over NCCL", "gloo": " over gloo", "none": ", one at a time"}[self.backend]
        return Run(
            description=words,
            backend=self.backend,
            device=self.kind,
            hosts=len(self.hosts),
            torch=str(torch.__version__),
        )


def visible_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def choose_devices(wanted: str, hosts: Sequence[Host], together: bool = True) -> Devices:
    """NCCL needs a GPU for each rank. With fewer, ranks share them over gloo."""
    has_gpus = all(host.gpus for host in hosts)
    if wanted == "cuda" and not has_gpus:
        where = "" if len(hosts) == 1 else f" on host {[host.gpus for host in hosts].index(0)}"
        raise InputError(
            f"--device cuda needs a GPU, and torch {torch.__version__} sees none{where}. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    on_gpus = has_gpus and wanted != "cpu"
    nccl = on_gpus and all(host.gpus >= host.ranks for host in hosts) and dist.is_nccl_available()
    return Devices("cuda" if on_gpus else "cpu", "none" if not together else "nccl" if nccl else "gloo", tuple(hosts))

"""The hand-over of activations from one pipeline stage to the next."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from layers.parallel.group import ALONE, Collective, Group
from layers.parallel.mesh import Mesh


@dataclass(frozen=True)
class StageLink:
    """With `residual_apart` the stream travels as two tensors, as in engines that fuse its add into the next norm.

    With `slices`, each attention rank sends only its share of a tensor, and the receivers gather the shares.
    """

    mesh: Mesh
    width: int
    residual_apart: bool = False
    slices: bool = False

    def send(self, hidden: Tensor, residual: Tensor) -> None:
        pipeline, sharers = self.mesh["pipeline"], self._sharers(len(hidden))
        for tensor in (hidden - residual, residual) if self.residual_apart else (hidden,):
            pipeline.send(tensor.flatten().tensor_split(sharers.size)[sharers.rank], pipeline.rank + 1)

    def receive(self, tokens: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        pipeline, sharers = self.mesh["pipeline"], self._sharers(tokens)
        like = torch.zeros(tokens * self.width // sharers.size, dtype=dtype, device=device)
        tensors = [sharers.all_gather(pipeline.receive(like, pipeline.rank - 1)) for _ in range(self._tensors)]
        return torch.stack(tensors).sum(0).view(tokens, self.width)

    def collectives(self, tokens: int) -> list[Collective]:
        pipeline, sharers, elements = self.mesh["pipeline"], self._sharers(tokens), tokens * self.width
        planned = []
        if pipeline.rank > 0:
            planned += sharers.planned("all_gather", elements, "stage input")
        if pipeline.rank < pipeline.size - 1:
            planned += pipeline.planned("send", elements // sharers.size, "stage output")
        return planned * self._tensors

    @property
    def _tensors(self) -> int:
        return 2 if self.residual_apart else 1

    def _sharers(self, tokens: int) -> Group:
        attention = self.mesh["attention"]
        return attention if self.slices and tokens * self.width % attention.size == 0 else ALONE

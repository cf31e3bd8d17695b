"""The inspector: what a checkpoint holds, and whether that is what its config says."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from layers.errors import ShardError
from layers.models.common import PREDICTION_FIELDS
from planner.checkpoint.comparison import Comparison
from planner.checkpoint.contents import Checkpoint
from planner.checkpoint.expected import Expected, expected_tensors
from planner.checkpoint.findings import SEVERITIES, Finding
from planner.checkpoint.headers import open_files
from planner.checkpoint.reads import Reads
from planner.checkpoint.shape_causes import explain_shapes
from planner.checkpoint.tree import tensor_rows
from planner.config.dtypes import declared_dtype, dtype_name
from planner.config.files import locate
from planner.config.hub import HubFiles
from planner.config.model import PreparedModel, prepare
from planner.config.source import CONFIG, ModelSource, Source, read_config_beside, read_source
from planner.config.units import format_bytes
from planner.errors import InputError
from planner.planning import plan

FORMAT = "shardlens.inspection"
VERSION = 1


@dataclass(frozen=True)
class Inspection:
    """`source` is None where there is no config to compare with. `shapes_agree` says that byte ranges can be given."""

    checkpoint: Checkpoint
    source: ModelSource | None
    findings: tuple[Finding, ...]
    shapes_agree: bool = False

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    @property
    def summary(self) -> str:
        tensors, files = self.checkpoint.tensors, self.checkpoint.files
        size = format_bytes(sum(tensor.nbytes for tensor in tensors.values()))
        errors, warnings = (sum(f.severity == severity for f in self.findings) for severity in ("error", "warning"))
        if errors:
            verdict = _counted(errors, "error")
        elif self.source is None:
            verdict = "the files are whole, but were not compared with a config"
        else:
            verdict = f"they match the config, with {_counted(warnings, 'warning')}" if warnings else "nothing wrong"
        return f"{_counted(len(tensors), 'tensor')}, {size} in {_counted(len(files), 'file')}: {verdict}."

    def reads(self, **keywords: Any) -> Reads:
        """What each rank reads under the layout that `plan()`'s keywords give."""
        if self.source is None:
            raise InputError("Without a config that Shardlens can plan, there is no layout to lay over the files.")
        if not self.shapes_agree:
            raise InputError("The weights do not have the shapes that the config gives, so no rank can load them.")
        if keywords.get("quantization"):
            raise InputError("A checkpoint is read as it is stored, so `quantization` does not apply.")
        return Reads(plan(replace(self.source, checkpoint=self.checkpoint), **keywords), self.checkpoint)

    def to_dict(self, search: str = "") -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "ok": self.ok,
            "summary": self.summary,
            "compared": self.source is not None,
            "findings": [finding.to_dict() for finding in self.findings],
            "files": [{"name": name, "bytes": size} for name, size in self.checkpoint.files.items()],
            "tensors": tensor_rows(self.checkpoint, search),
        }


def inspect_checkpoint(
    source: str | os.PathLike[str], *, public: bool = False, config: Source | None = None
) -> Inspection:
    """Read the headers of a file, folder or Hub model, and compare them with its own config or with `config`."""
    files, name = locate(source, public=public)
    checkpoint = open_files(files, name)
    findings = [Finding("error", p.kind, p.message, p.cause, file=p.file) for p in checkpoint.problems]
    given = None if config is None else read_source(config, public=public)
    has_config = files.size(CONFIG) is not None
    try:
        model_source = replace(given or read_config_beside(files, checkpoint), folder=checkpoint.folder)
        if isinstance(files, HubFiles):
            address = files.address
            model_source = replace(model_source, name=files.label, hub_id=address.repo_id, revision=address.revision)
        model = _prepare(model_source, checkpoint)
        expected = expected_tensors(model, checkpoint)
    except (InputError, ShardError) as error:
        if given:
            raise InputError(str(error)) from None
        finding = Finding("warning" if has_config else "note", "not-compared", "No config was compared.", str(error))
        return Inspection(checkpoint, None, (*findings, finding))
    if checkpoint.tensors or not findings:
        findings += _compare(model, checkpoint, expected)
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    model_source = replace(model_source, checkpoint=None if checkpoint.problems else checkpoint)
    return Inspection(checkpoint, model_source, tuple(findings), not any(t.is_misshapen for t in expected))


def _prepare(source: ModelSource, checkpoint: Checkpoint) -> PreparedModel:
    """Our own layers read every format and every stored tensor, which an engine may not."""
    return prepare(replace(source, checkpoint=checkpoint), "torch")


def _compare(model: PreparedModel, checkpoint: Checkpoint, expected: list[Expected]) -> Iterator[Finding]:
    config = model.source.config
    fields = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    declared = declared_dtype(config)
    comparison = Comparison(
        checkpoint,
        expected,
        layers=len(model.spec.blocks),
        extra_layers=max(int(text) if (text := str(fields.get(key))).isdecimal() else 0 for key in PREDICTION_FIELDS),
        quantization=model.quantization.name if model.quantization else None,
        dtype=dtype_name(declared) if declared else None,
    )
    others = comparison.findings()

    def replan(edited: dict[str, Any]) -> list[Expected]:
        try:
            return expected_tensors(_prepare(replace(model.source, config=edited), checkpoint), checkpoint, sample=True)
        except (InputError, ShardError):
            return []

    if misshapen := [t for t in expected if t.header and t.is_misshapen and t.header.name not in comparison.explained]:
        head_dim = model.spec.hidden // model.head_counts[0] if model.head_counts else None
        yield from explain_shapes(misshapen, config, head_dim, replan)
    yield from others


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

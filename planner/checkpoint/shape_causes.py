"""Why tensors are misshapen: find the one config field whose change makes them fit, by planning again with it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from planner.checkpoint.expected import Expected
from planner.checkpoint.findings import Finding, describe
from planner.checkpoint.tree import fold_numbers

Config = dict[str, Any]

_SIZE_FIELD = re.compile(r"(size|size_mlp|dim|heads?|head_kv|embd|inner|rank|experts|positions|position_embeddings)$")
_HEAD_COUNT = re.compile(r"heads|n_head")
_RATIOS_TRIED = 3
_CAUSES = {
    "resized-vocabulary": "Tokens were added or the table was padded, and the config is from before that.",
    "wrong-head-count": "The config's head count is not that of these weights: it was edited, or is another model's.",
    "wrong-head-width": "Without a right head_dim, a head's width is taken as hidden size ÷ heads.",
    "misshapen-tensor": "The config and the weights are from different models or revisions.",
}


class _Edit(NamedTuple):
    field: str
    old: Any
    new: int

    @property
    def kind(self) -> str:
        if "vocab" in self.field:
            return "resized-vocabulary"
        if self.field.endswith("head_dim"):
            return "wrong-head-width"
        return "wrong-head-count" if _HEAD_COUNT.search(self.field) else "misshapen-tensor"

    def __str__(self) -> str:
        return f"{self.field} = {self.new} (the config has {'none' if self.old is None else self.old})"


def explain_shapes(
    misshapen: list[Expected], config: Config, head_dim: int | None, replan: Callable[[Config], list[Expected]]
) -> Iterator[Finding]:
    """`replan` gives the tensors of another config, and none if that does not build."""
    left = {tensor.header.name: tensor for tensor in misshapen if tensor.header}
    section = "text_config" if isinstance(config.get("text_config"), dict) else None
    fields = config[section] if section else config
    mended: dict[_Edit, set[str]] = {}
    for edit in _edits(fields, head_dim, misshapen):
        edited = fields | {edit.field: edit.new}
        tensors = replan(config | {section: edited} if section else edited)
        wrong = {t.header.name for t in tensors if t.header and t.is_misshapen}
        # An edit that spoils other tensors explains nothing.
        if wrong <= left.keys():
            fitting = {(t.family, t.shape) for t in tensors}
            mended[edit] = {name for name, t in left.items() if t.header and (t.family, t.header.shape) in fitting}
    while mended and (names := max((names & left.keys() for names in mended.values()), key=len)):
        edits = [edit for edit, own in mended.items() if names <= own]
        kind = edits[0].kind
        group = [left.pop(name) for name in list(left) if name in names]
        yield _finding(kind, group, f"{_CAUSES[kind]} The shapes fit with {' or with '.join(map(str, edits))}.")
    transposed = [t for t in left.values() if t.header and t.header.shape == t.shape[::-1]]
    if transposed:
        yield _finding("misshapen-tensor", transposed, "They are stored transposed: the converter swapped their axes.")
    if others := [t for t in left.values() if t.header and t.header.shape != t.shape[::-1]]:
        cause = (
            "No single change to the config explains this. The weights are another model's, were pruned or sharded "
            "already, or were quantized with other bits or groups than the config declares."
        )
        yield _finding("misshapen-tensor", others, cause)


def _edits(fields: Config, head_dim: int | None, misshapen: list[Expected]) -> Iterator[_Edit]:
    ratios = Counter(
        Fraction(found, expected)
        for tensor in {fold_numbers(t.name): t for t in misshapen}.values()
        if tensor.header and len(tensor.header.shape) == len(tensor.shape)
        for found, expected in zip(tensor.header.shape, tensor.shape, strict=True)
        if found != expected and found and expected
    )
    sizes = {key: int(value) for key, value in fields.items() if _SIZE_FIELD.search(key) and str(value).isdecimal()}
    heads = sizes.get("num_attention_heads")
    implied = {"head_dim": head_dim, "num_key_value_heads": heads}
    sizes = sizes | {key: value for key, value in implied.items() if value and key not in sizes}
    for key, size in sizes.items():
        values = {size * ratio for ratio, _ in ratios.most_common(_RATIOS_TRIED)}
        if _HEAD_COUNT.search(key):  # more heads in the same hidden size are narrower ones
            values |= {size / ratio for ratio, _ in ratios.most_common(_RATIOS_TRIED)}
        if key == "num_key_value_heads" and heads and any("qkv" in tensor.name for tensor in misshapen):
            values |= {Fraction(count) for count in range(1, heads + 1) if heads % count == 0}
        yield from (_Edit(key, fields.get(key), int(v)) for v in sorted(values) if v.denominator == 1 and v != size)


def _finding(kind: str, group: list[Expected], cause: str) -> Finding:
    headers = [(tensor.header, tensor.shape) for tensor in group if tensor.header]
    examples = list({(header.shape, shape): (header, shape) for header, shape in reversed(headers)}.values())[::-1]
    shapes = "; ".join(f"{h.name:.200} is {list(h.shape)} where the config gives {list(s)}" for h, s in examples[:3])
    names = tuple(header.name for header, _ in headers)
    lead = f"{describe(names)} have other shapes than the config gives: " if len(names) > 1 else ""
    return Finding("error", kind, f"{lead}{shapes}.", cause, names)

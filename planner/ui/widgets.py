"""Streamlit widgets that read and write a visit's inputs, so that a value outlives the page that shows it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
import streamlit as st

from planner.ui import markup
from planner.ui.controls import CONTROLS, Control
from planner.ui.visit import Visit

_LAUNCH_LINES = 2
_CHART = {"displayModeBar": False, "doubleClick": False}


def bound(visit: Visit, name: str, shown: object) -> dict[str, Any]:
    """Keywords for a widget that shows `shown`, and sets the input `name` when it is changed."""
    key = f"input_{name}"
    if key not in st.session_state or st.session_state[key] != shown:
        st.session_state[key] = shown
    return {"key": key, "on_change": lambda: visit.set(**{name: st.session_state[key]})}


def control(visit: Visit, name: str, spec: Control | None = None) -> None:
    spec = spec or CONTROLS[name]
    value = visit.get(name) or spec.default
    if not spec.options:
        st.text_input(spec.label, help=spec.help, placeholder=spec.placeholder, **bound(visit, name, value))
        return
    options = [*(() if spec.default else ("",)), *spec.options]
    st.selectbox(
        spec.label,
        options if value in options else [value, *options],
        format_func=lambda option: option or spec.placeholder,
        help=spec.help,
        accept_new_options=not spec.closed,
        **bound(visit, name, value),
    )


def controls(visit: Visit, *names: str) -> None:
    for name, column in zip(names, st.columns(len(names), gap="xsmall"), strict=True):
        with column:
            control(visit, name)


def choice(
    visit: Visit, name: str, label: str, options: Sequence[str], fallback: str = "", words: Callable[[str], str] = str
) -> str:
    """A menu whose options depend on the plan. An input that is not among them gives way to the fallback."""
    value = chosen(visit, name, options, fallback)
    st.selectbox(label, options, format_func=words, **bound(visit, name, value))
    return value


def chosen(visit: Visit, name: str, options: Sequence[str], fallback: str = "") -> str:
    return next(value for value in (visit.get(name), fallback, options[0]) if value in options)


def switch(visit: Visit, name: str, label: str, options: Sequence[str]) -> str:
    value = chosen(visit, name, options)
    st.segmented_control(label, options, required=True, label_visibility="collapsed", **bound(visit, name, value))
    return value


def chart(figure: go.Figure, name: str, on_pick: Callable[[str], object] | None = None) -> None:
    """`on_pick` gets what the clicked tile or point reports."""
    key = f"chart_{name}"

    def picked() -> None:
        for point in st.session_state[key].selection.points[:1]:
            if on_pick and isinstance(pick := point.get("customdata"), str) and pick:
                on_pick(pick)

    height = figure.layout.height
    if on_pick:
        st.plotly_chart(figure, height=height, key=key, config=_CHART, on_select=picked, selection_mode="points")
    else:
        st.plotly_chart(figure, height=height, key=key, config=_CHART)


def section(heading: str, help_line: str) -> None:
    st.html(markup.section(heading, help_line))


def problem(error: object, tag: str = "Cannot read that") -> None:
    st.html(markup.banner("bad", tag, str(error)))


def grid(rows: Sequence[Mapping[str, Any]]) -> None:
    """A table that scrolls, sorts and searches. Whole numbers get separators."""
    if not rows:
        st.html(markup.hint("Nothing to list."))
        return
    number = st.column_config.NumberColumn(format="localized")
    columns = {name: number for name, value in rows[0].items() if type(value) is int}
    st.dataframe(rows, hide_index=True, column_config=columns, placeholder="–")


def launch(commands: Mapping[str, Any]) -> None:
    lines = commands["commands"]
    for place, line in enumerate(lines):
        if place in (0, _LAUNCH_LINES):
            box = st.expander(f"{len(lines) - place} more commands") if place else st.container()
        if len(lines) > 1:
            box.html(markup.hint(line["where"]))
        box.code(line["command"], language=None, wrap_lines=True)
    if commands["notes"]:
        st.html(markup.notes(commands["notes"]))

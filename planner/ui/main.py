"""The app's frame: the sidebar, the pages and the URL."""

from __future__ import annotations

from functools import partial

import streamlit as st

from planner.ui import markup, sidebar, widgets
from planner.ui.figures.colours import rank_colour
from planner.ui.hosting import is_public
from planner.ui.views import inspector, memory, overview, search, shards, verify
from planner.ui.visit import Visit

_PAGES = {
    "plan": ("Plan", overview.show),
    "shards": ("Shards", shards.show),
    "memory": ("Memory and traffic", memory.show),
    "search": ("Search", search.show),
    "inspect": ("Inspect", inspector.show),
    "verify": ("Verify", verify.show),
}
_BARS = "".join(
    f'<rect x="2" y="{2 + 7.3 * n}" width="28" height="6" rx="2" fill="{rank_colour(n)}"/>' for n in range(4)
)
_LOGO = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32" width="32" height="32">{_BARS}</svg>'


def main() -> None:
    st.set_page_config(page_title="Shardlens", page_icon=_LOGO, layout="wide")
    st.logo(_LOGO)
    st.html(markup.style("style.css", "app.css"))
    if "visit" not in st.session_state:
        st.session_state["visit"] = Visit(st.query_params.to_dict(), is_public())
    visit: Visit = st.session_state["visit"]
    pages = {
        path: st.Page(partial(show, visit), title=title, url_path=path, default=path == "plan")
        for path, (title, show) in _PAGES.items()
    }
    st.session_state["pages"] = pages
    page = st.navigation(list(pages.values()), position="top")
    if st.query_params.to_dict() != visit.query():
        st.query_params.from_dict(visit.query())
    sidebar.show(visit)
    with st.container():  # always there, so that what follows keeps its place and is not drawn anew
        if visit.upload_error:
            widgets.problem(visit.upload_error, "Upload not used")
        if visit.notice:
            st.html(markup.banner("info", "Note", visit.notice))
    page.run()


if __name__ == "__main__":
    main()

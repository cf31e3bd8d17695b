"""The time from a changed control until the plan page is redrawn in Chromium: `python -m benchmarks.redraw`."""

from __future__ import annotations

import time
from statistics import median

from benchmarks.browser import choose, chromium, served, settle, type_choice

# The heads map has a tile for each rank, so the last rank's shows that the charts hold the new plan.
_DRAWN = """tp => document.querySelector('.sl-chip')?.textContent === `tp ${tp}`
    && ['heads', 'nodes', 'memory'].every(name => {
        const plot = document.querySelector(`.st-key-chart_${name} .js-plotly-plot`);
        return plot && [...plot.querySelectorAll('text')].some(text => text.textContent.trim().endsWith(`${tp - 1}`));
    })
"""
_PAINTED = "() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def redraw_seconds() -> float:
    """The median over changes of Llama-3.1-70B's tp, from the key press to the painted page."""
    with served() as address, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(120_000)
        page.goto(f"{address}/?model=Llama-3.1-70B&tp=8")
        settle(page)
        choose(page, "tp", "2")
        page.wait_for_function(_DRAWN, arg=2)
        times = []
        for tp in (16, 4, 8, 16, 4, 8, 16):
            settle(page)
            type_choice(page, "tp", str(tp))
            page.wait_for_timeout(300)
            start = time.perf_counter()
            page.keyboard.press("Enter")
            page.wait_for_function(_DRAWN, arg=tp)
            settle(page)
            page.evaluate(_PAINTED)
            times.append(time.perf_counter() - start)
        return median(times)


if __name__ == "__main__":
    print(f"{redraw_seconds():.2f} s")

"""Take the pictures in assets/screenshots: `python -m tests.ui.screenshots`."""

from pathlib import Path

from benchmarks.browser import chromium, served, settle

FOLDER = Path(__file__).parents[2] / "assets" / "screenshots"
SHOTS = {
    "plan": ("/?model=Llama-3.1-70B&tp=16&rank=3", 996),
    "shards": ("/shards?model=DeepSeek-V3&tp=8&ep=8&gpu=H200&layer=3&rank=2", 1270),
    "memory": ("/memory?model=Qwen3-235B-A22B-FP8&engine=sglang&tp=2&dp=4&ep=8&max_model_len=32k", 1120),
    "search": ("/search?model=DeepSeek-V3&tp=16&gpu=H200&gpus=16&max_model_len=32k", 1400),
}

if __name__ == "__main__":
    with served() as address, chromium() as browser:
        for name, (path, height) in SHOTS.items():
            page = browser.new_page(viewport={"width": 1440, "height": height})
            page.set_default_timeout(120_000)
            page.goto(address + path)
            settle(page)
            page.wait_for_timeout(1500)
            page.screenshot(path=FOLDER / f"{name}.png")
            page.close()

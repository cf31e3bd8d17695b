import json

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.browser import chromium, served, settle
from planner import plan
from tests.ui.models import TINY


@pytest.fixture(scope="package")
def address():
    with served() as address:
        yield address


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, address):
    """Opens the app as a new visitor. No page may raise, or ask any other host for anything."""
    pages, faults = [], []

    def open_page(path="/", server=address, **options):
        page = browser.new_page(viewport={"width": 1280, "height": 900}, **options)
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda r: faults.append(r.url) if r.url.startswith("http") and server not in r.url else None)
        pages.append(page)
        page.goto(server + path)
        settle(page)
        return page

    yield open_page
    for page in pages:
        faults += page.get_by_test_id("stException").all_inner_texts()
        page.close()
    assert not faults


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    (folder / "config.json").write_text(json.dumps(TINY))
    generator = torch.Generator().manual_seed(0)
    shapes = {shard.tensor: shard.shape for shard in plan(TINY).shards()}
    weights = {name: (torch.randn(shape, generator=generator) / 20).bfloat16() for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return folder

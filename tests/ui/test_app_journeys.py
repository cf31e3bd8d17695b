"""What visitors come to do, in Chromium."""

import json
import shutil
import subprocess
import sys

from playwright.sync_api import expect

from benchmarks.browser import choose, served
from planner import plan
from tests.ui.driving import assert_looks_right, click_tile, download, go_to, main, shows, upload
from tests.ui.models import TINY


def test_upload_change_download_and_verify(visit, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(TINY))
    page = visit()
    shows(page, "16.43 GiB")  # it opens on a preset that is already planned
    upload(page, "config.json", config.read_bytes())
    shows(page, "Will not load")  # 8 ranks, 4 heads
    choose(page, "tp", "2")
    shows(page, "loads tp 2")
    page.get_by_role("button", name="Download").click()
    exported = download(page, "Plan JSON")
    command = [sys.executable, "-m", "planner.cli", "plan", config, "--tp", "2", "--json"]
    assert exported == subprocess.run(command, capture_output=True, check=True).stdout
    assert download(page, "Shards CSV").startswith(b"rank,tensor,")
    page.keyboard.press("Escape")

    main(page).get_by_role("button", name="Verify").click()
    expect(page.get_by_role("button", name="Cancel")).to_be_visible()
    go_to(page, "Shards", "Shards of this tensor")  # leaving the page does not end the run
    go_to(page, "Verify", "Predicted beside measured")
    assert_looks_right(page, "verify-passed")
    report = download(page, "Download the report")
    assert [check["status"] for check in json.loads(report)["checks"]] == ["passed"] * 5

    page.get_by_role("button", name="Run verify").click()
    page.get_by_role("button", name="Cancel").click()
    shows(page, "cancelled")
    upload(page, "report.json", exported, main(page))
    shows(page, "This is a plan, not a verification report")
    upload(page, "report.json", report, main(page))
    shows(page, "✓ passed")


def test_clicks_drill_down_and_the_link_reproduces_them(visit, address):
    page = visit("/shards?model=Llama-3.1-70B&tp=16")
    click_tile(page, "layers", "7")
    shows(page, "Tensors of layer 7")
    click_tile(page, "layer", "4 model.layers.{layer}.self_attn.v_proj.weight")
    shows(page, "On rank 4")
    click_tile(page, "tensor", "11")
    shows(page, "On rank 11")
    other = visit(page.url.removeprefix(address))
    shows(other, "model.layers.7.self_attn.v_proj.weight")
    shows(other, "On rank 11 · 768 × 8192")
    other.get_by_text("By parameter").click()
    shows(other, "v_proj.weight [640:768, 0:8192]")  # KV head 5, of 128 rows
    assert_looks_right(other, "parameter")


def test_choosing_an_expert_finds_its_rank(visit):
    page = visit(
        "/shards?model=Qwen3-30B-A3B&tp=4&ep=4&tensor=model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"
    )
    choose(page, "expert", "100")
    shows(page, "experts.100.up_proj.weight")
    shows(page, "On rank 3")  # 128 experts, 32 on each rank
    assert_looks_right(page, "expert")


def test_two_visitors_never_see_each_others_model(visit):
    first, second = visit("/?model=Qwen3-8B&tp=2"), visit("/?model=SmolLM2-135M&tp=2")
    stored = plan(TINY | {"num_hidden_layers": 7}, tp=4, gpu="L40S", max_model_len=1000)
    upload(first, "plan.json", stored.to_json().encode())
    shows(first, stored.verdict)
    second.get_by_role("button", name="tp 3 (3 GPUs)").click()
    shows(second, "loads tp 3")
    shows(second, "30 layers")
    go_to(first, "Shards", "7 layers")
    assert "SmolLM2" not in main(first).inner_text()
    assert "Uploaded" not in second.url + second.locator("body").inner_text()
    upload(second, "config.json", b'{"hidden_size": ')
    shows(second, "Upload not used")
    shows(second, "loads tp 3")  # nothing was lost
    choose(second, "tp", "12")  # a typed size is taken as it is, though the menu has 128
    shows(second, "tp 12")
    assert "tp=12" in second.url.partition("?")[2].split("&")


def test_search_hands_its_winner_to_the_plan(visit):
    page = visit("/search?model=Qwen3-32B&gpus=4&objective=latency")
    shows(page, "Best by latency: tp 4")
    page.get_by_role("button", name="Keep the current plan").click()
    expect(page.locator(".st-key-input_right input")).to_have_value("Kept 1: Qwen3-32B, tp 1, H100-80GB, vllm")
    page.get_by_role("button", name="Plan this layout").click()
    shows(page, "loads tp 4")
    go_to(page, "Memory and traffic", "Who sends to whom")
    page.get_by_text("Use your own start-up log").click()
    page.locator("textarea").fill("INFO [gpu_worker.py] Available KV cache memory: 41.50 GiB")
    page.get_by_role("button", name="Use this log").click()
    shows(page, "logged")
    shows(page, "41.5")


def test_inspector_shows_a_checkpoint_and_names_its_fault(visit, checkpoint, tmp_path):
    page = visit("/inspect?model=GPT-2&tp=2")
    choose(page, "checkpoint", str(checkpoint))
    shows(page, "Every tensor")
    expect(main(page).locator(".sl-banner.good")).to_be_visible()
    assert_looks_right(page, "inspect-tensors")
    page.get_by_text("Reads by rank").click()
    shows(page, "Files that each rank reads at tp 2")
    assert_looks_right(page, "inspect-reads")
    page.get_by_text("Values", exact=True).click()
    shows(page, "Frames are the ranks' slices at tp 2")
    assert_looks_right(page, "inspect-values")
    resized = shutil.copytree(checkpoint, tmp_path / "resized")
    (resized / "config.json").write_text(json.dumps(TINY | {"vocab_size": 500}))
    choose(page, "checkpoint", str(resized))
    shows(page, "Likely cause")
    shows(page, "vocab")


def test_a_public_server_reads_no_local_path_and_starts_no_run(visit, checkpoint):
    with served("--public") as public:
        page = visit(f"/?model={checkpoint}", server=public)
        shows(page, "No plan yet")
        go_to(page, "Inspect", "Start here")
        choose(page, "checkpoint", str(checkpoint))
        shows(page, "Cannot read that")
        choose(page, "model", "Qwen3-8B")
        go_to(page, "Verify", "starts no runs")
        expect(page.get_by_role("button", name="Run verify")).to_have_count(0)


def test_a_hub_model_is_inspected_and_verified_on_its_real_weights(visit):
    page = visit("/inspect?model=HuggingFaceTB/SmolLM2-135M-Instruct&tp=3")
    page.get_by_role("button", name="Use sidebar model").click()
    shows(page, f"{30 * 9 + 2} tensors")  # nine in each layer, the embedding and the last norm
    shows(page, "nothing wrong")
    go_to(page, "Verify", "What a run checks")
    page.get_by_text("Real weights").click()
    shows(page, "downloaded first")
    page.get_by_role("button", name="Run verify").click()
    shows(page, "passes all 5 checks")
    assert json.loads(download(page, "Download the report"))["checkpoint"]["kind"] == "real"


def test_an_exported_plan_joins_the_comparison(visit):
    page = visit("/search?model=Qwen3-8B&gpus=2")
    page.get_by_role("button", name="Add an exported plan").click()
    upload(page, "plan.json", plan("GPT-2", tp=4, gpu="L40S").to_json().encode(), page.get_by_test_id("stPopoverBody"))
    expect(page.locator(".st-key-input_right input")).to_have_value("Kept 1: GPT-2, tp 4, L40S, vllm")
    expect(main(page).get_by_role("cell", name="L40S")).to_be_visible()

"""The GPU paths. They run wherever there is a GPU."""

import json
import os

import pytest
import torch

from tests.verify import models
from tests.verify.models import assert_all_pass, config_file, shardlens, verified

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]


@pytest.mark.parametrize(
    ("config", "keywords"),
    [
        (models.LLAMA, {"tp": 1}),
        (models.LLAMA, {"tp": 2}),
        (models.LLAMA, {"pp": 2}),
        (models.DEEPSEEK_V3, {"dp": 2, "ep": 2}),
        (models.QWEN3_MOE, {"tp": 2, "dp": 2, "engine": "sglang"}),
    ],
)
def test_ranks_on_gpus(tmp_path, config, keywords):
    report = verified(config_file(tmp_path, config), keywords, device="auto")
    assert_all_pass(report)
    assert (report.run.device, report.run.backend) == ("cuda", "nccl" if len(report.ranks) <= GPUS else "gloo")
    for rank in report.ranks:
        assert rank.device == f"cuda:{rank.rank % GPUS}"
        # The allocator rounds each tensor up to 512 bytes.
        assert 0 <= rank.gpu_bytes.measured - rank.gpu_bytes.predicted <= 512 * rank.regions


def test_ranks_share_the_one_visible_gpu(tmp_path):
    last = os.environ.get("CUDA_VISIBLE_DEVICES", str(GPUS - 1)).split(",")[-1]
    done = shardlens("verify", config_file(tmp_path, models.LLAMA), "--tp=2", "--json", CUDA_VISIBLE_DEVICES=last)
    report = json.loads(done.stdout)
    assert report["ok"] and report["run"]["description"] == "2 processes sharing 1 GPU over gloo"

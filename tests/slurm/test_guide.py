"""docs/guides/cluster.md on the loopback cluster: planned as it is written, and submitted with a tiny model."""

import re
import sys
from pathlib import Path

import pytest
import torch

from tests.guides import follow
from tests.presets import make_inputs, smaller
from tests.toy import read_metrics, read_weights

pytestmark = pytest.mark.slurm


def test_a_first_job_on_a_cluster(cluster, tmp_path, monkeypatch):
    small = [*smaller("prime_7b", make_inputs(tmp_path)), "model.dtype=float32", "run.total_steps=2"]
    small += ["cluster={gpus_per_node: 1, cpus_per_gpu: 1, request_gpus: false}"]

    def run(*words):
        words += tuple(small) if words[0] == "submit" else ()
        output = cluster.run(sys.executable, "-m", "prime_megatron", *words, cwd=tmp_path).stdout
        if words[0] == "submit":
            job, log = re.search(r"Submitted job (\d+). Its log is (.*)", output).groups()
            assert cluster.wait_for(job, Path(log)) == "COMPLETED", Path(log).read_text()
        return output

    monkeypatch.chdir(tmp_path)
    follow("cluster.md", run)
    assert {"rollout/logprob_gap", "rollout/truncated_fraction"} <= read_metrics("runs/first-job")[-1].keys()
    assert Path("runs/first-job/report.html").exists()
    torch.testing.assert_close(read_weights("first-model"), read_weights("runs/first-job/model"), rtol=0, atol=0)

"""A user's source with a model of its own, the critic, Monte Carlo values and the judge, all in one run.

Also the commands `label` and `audit`.
"""

import json
import os

import pytest

from tests.credit.test_judge import faults_b, serving
from tests.gpu_paths.toy import QUICK, WITHOUT_TRITON, assert_same_within_rounding, write_toy
from tests.ranks import ROOT
from tests.toy import read_metrics

pytestmark = pytest.mark.gpu_paths
# At import, since the machines keep the environment that they started with.
os.environ["NO_PROXY"] = os.environ["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy', '')}"


def test_every_kind_of_source_agrees_with_the_cpu(machine, tmp_path):
    with serving(faults_b) as (url, _):
        sources = {
            # At weight 0: its log-ratios are rounding noise after one step. Its model's gradients are compared.
            "own": f"{{source: '{ROOT}/examples/prefix_loss.py:PrefixValue', weight: 0, scale: 1}}",
            "critic": "{source: critic, lr: 1e-3, adam_eps: 1e-3, critic_only_steps: 0}",
            "values": "{source: monte_carlo, completions: 2}",
            "judge": f"{{source: judge, base_url: '{url}', model: m}}",
        }
        words = ["train", *write_toy(tmp_path), *WITHOUT_TRITON, "algorithm={name: grpo, advantage: none}"]
        words += [f"credit.{name}={entry}" for name, entry in sources.items()]
        layout = ["parallel.tensor=2", "offload={optimizer: true, reward_model: true}"]
        done = machine("te").run(tmp_path, *words, *layout, "run.dir=gpu", ranks=2, patches=QUICK)
        machine("cpu").run(tmp_path, *words, "run.dir=cpu", patches=QUICK)
    assert not done.waits
    assert_same_within_rounding(tmp_path / "gpu", tmp_path / "cpu")
    for name in sources:
        assert max(record[f"credit/{name}/advantage_std"] for record in read_metrics(tmp_path / "gpu")) > 0, name


def test_label_writes_the_cpus_file(machine, tmp_path):
    words = ["label", *write_toy(tmp_path), "label={soft: true, completions: 4, max_prompts: 8}"]
    words += ["data.max_response_length=40"]  # a response that is cut off in its first step has no label
    machine("local").run(tmp_path, *words, "run.dir=gpu", ranks=2, patches=["tokens_from_seeds"])
    machine("cpu").run(tmp_path, *words, "run.dir=cpu", patches=["tokens_from_seeds"])
    ours, theirs = ((tmp_path / run / "label/steps.jsonl").read_text().splitlines() for run in ("gpu", "cpu"))
    assert ours == theirs and len({label for line in ours for label in json.loads(line)["labels"]}) > 1


def test_audit_gives_the_cpus_figures(machine, tmp_path):
    words = ["audit", *write_toy(tmp_path), *WITHOUT_TRITON, "algorithm.name=grpo", "rollout.n=8"]
    words += ["audit={steps: 4, reference_responses: 64}"]
    done = machine("te").run(tmp_path, *words, "offload.optimizer=true", "run.dir=gpu", ranks=2, patches=QUICK)
    machine("cpu").run(tmp_path, *words, "run.dir=cpu", patches=QUICK)
    ours, theirs = (json.loads((tmp_path / run / "audit/summary.json").read_text()) for run in ("gpu", "cpu"))
    assert not done.waits and abs(theirs["summed_alignment"]) > 0.05
    for key in ("alignment", "outcome_alignment", "summed_alignment", "reference_agreement"):
        assert ours[key] == pytest.approx(theirs[key], abs=0.01), key

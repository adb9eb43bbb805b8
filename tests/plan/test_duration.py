"""The estimate of a run's hours: against the sampler's window, one timed step, and sums done by hand."""

import heapq
import json
import math
import random
import re
from dataclasses import replace
from statistics import fmean

import pytest

from benchmarks.gpu import MODELS
from prime_megatron.cli import main
from prime_megatron.config import load_config
from prime_megatron.plan.assumptions import Assumptions, LengthDistribution
from prime_megatron.plan.decoding import rollout_decoding
from prime_megatron.plan.duration import faster_settings, run_steps, step_time
from prime_megatron.plan.job import Job, gpu_named
from prime_megatron.plan.work import pass_flops
from prime_megatron.rollout.window import Quota, Window


def planned(preset, *overrides, ranks=8, engine="vllm", **assumed):
    config = load_config(preset, overrides)
    return Job.create(config, ranks, gpu_named("h100"), "bfloat16", engine), Assumptions.create(config, **assumed)


def plan(capsys, *arguments, status=0):
    assert main(["plan", *arguments]) == status
    return "".join(capsys.readouterr())


def hours(text):
    return float(re.search(r"About ([\d,.]+) hours", text)[1].replace(",", ""))


def simulated_decoding_steps(job, assumed, steps=8):
    """The mean of the last steps, with the real window over a pool of slots that takes responses in order."""
    config, lengths, draw = job.config, assumed.lengths, random.Random(0)
    wanted, slack = config.data.prompts_per_step, config.rollout.max_staleness
    quota = Quota(wanted, config.algorithm.max_prompts_drawn(wanted), slack)
    ahead, carried, durations = config.rollout.look_ahead(wanted, wanted, on_gpu=True), [], []
    for step in range(steps):
        window, groups, ends, now = Window(quota), [], [], 0
        free = [0] * (job.engines * config.rollout.max_sequences)

        def start(group):
            groups.append(group)  # noqa: B023
            number, group["spans"] = window.add(slack - step + group["first step"]), []  # noqa: B023
            for left in filter(None, group["left"]):
                heapq.heappush(free, end := max(heapq.heappop(free), now) + left)  # noqa: B023
                group["spans"].append((end, left))
            heapq.heappush(ends, (max((end for end, _ in group["spans"]), default=0), number))  # noqa: B023

        for group in carried:
            start(group)
        while not window.ready:
            while len(groups) < min(window.needed + ahead, window.most_needed):
                left = [draw.lognormvariate(math.log(lengths.median), lengths.sigma) for _ in range(config.rollout.n)]
                start({"first step": step, "left": [min(each, lengths.limit) for each in left]})
            now, number = heapq.heappop(ends)
            window.settle(number, groups[number].setdefault("passes", draw.random() < assumed.pass_rate))
        taken = set(window.taken())
        carried = [group for number, group in enumerate(groups[: window.needed]) if number not in taken]
        for group in carried:
            group["left"] = [min(max(end - now, 0), left) for end, left in group["spans"]]
        durations.append(now)
    return fmean(durations[2:])


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize("slots", [16, 128, 4096])
@pytest.mark.parametrize("pass_rate", [None, 0.5, 0.15])
def test_the_decoding_steps_are_those_of_the_samplers_window(staleness, slots, pass_rate):
    settings = [f"rollout={{n: 8, max_staleness: {staleness}, max_sequences: {slots}}}", "data.prompts_per_step=32"]
    settings += ["algorithm.oversample_factor=10", f"algorithm.filter={'accuracy' if pass_rate else 'none'}"]
    job, assumed = planned("prime_7b", *settings, ranks=2, engine="embedded", pass_rate=pass_rate)
    assert rollout_decoding(job, assumed).steps == pytest.approx(simulated_decoding_steps(job, assumed), rel=0.3)


def test_it_is_near_the_step_that_was_timed_on_an_h100(tmp_path):
    """docs/performance.md has it: 10.5 s, of which 5.3 s are generation."""
    (tmp_path / "config.json").write_text(json.dumps(MODELS["qwen3-0.6b"]))
    settings = [
        f"model.path={tmp_path}",
        "algorithm.filter=none",
        "rollout={n: 8, ignore_eos: true, max_sequences: 256}",
    ]
    settings += ["data={prompts_per_step: 32, max_response_length: 512, val_files: []}", "kernels.layers=local"]
    job, assumed = planned("quickstart", *settings, ranks=1, engine="embedded")
    time = step_time(job, replace(assumed, prompt_length=256))
    assert time.seconds["rollout"] == pytest.approx(5.3, rel=0.15)
    assert time.total == pytest.approx(10.5, rel=0.15)


def test_the_arithmetic_gives_prime_rls_published_mfu(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["qwen3-0.6b"]))
    job, _ = planned("quickstart", f"model.path={tmp_path}")
    per_token = pass_flops(job, job.models[0], 1, 16385 / 2, trains=True)
    assert 11_900 * per_token / 989e12 == pytest.approx(0.111, abs=5e-4)


def test_lengths_have_the_moments_of_a_log_normal_that_is_cut_off():
    assert LengthDistribution(100, 10**9).mean == pytest.approx(100 * math.exp(0.5), rel=0.01)
    draw = random.Random(0)
    drawn = [min(draw.lognormvariate(math.log(100), 1), 300) for _ in range(20_000)]
    assert LengthDistribution(100, 300).mean_square == pytest.approx(fmean(each**2 for each in drawn), rel=0.02)


def test_a_run_by_epochs_counts_the_prompts_that_the_filter_uses_up(capsys):
    assert run_steps(*planned("prime_7b", "run.total_epochs=2", train_rows=51_200, pass_rate=0.5)) == 200
    assert run_steps(*planned("prime_7b", train_rows=102_400, pass_rate=0.01)) == 100  # it draws 1,024 at most
    text = " ".join(plan(capsys, "prime_7b", "data.train_files=[own.jsonl]").split())
    assert "for 100 steps. For the whole run's, give the number of prompts in an epoch with --train-rows" in text


def test_the_text_is_marked_as_an_estimate_and_follows_each_option(capsys):
    text = plan(capsys, "dapo_32b", "--response-length", "3000")
    assert "Time (an estimate)" in text and "a median of 3,000 tokens" in " ".join(text.split())
    assert hours(plan(capsys, "dapo_32b", "--response-length", "300")) < hours(text) / 4
    for slower in (["--mfu", "0.1"], ["--gpu", "a100"], ["--train-rows", "40000"], ["rollout.custom_all_reduce=false"]):
        assert hours(plan(capsys, "dapo_32b", "--response-length", "3000", *slower)) > hours(text), slower
    assert "an H100's, since the card has no name" in plan(capsys, "prime_7b", "--gpu", "96")


@pytest.mark.parametrize("preset", ["pure_7b", "dapo_32b"])
def test_each_saving_can_be_pasted_and_gives_its_hours(capsys, preset):
    savings = re.findall(r"^  Saves .*, for ([\d,.]+) hours: (.*)$", plan(capsys, preset), re.MULTILINE)
    assert [key in line for (_, line), key in zip(savings, ("staleness", "fp8", "ranks"), strict=True)] == [True] * 3
    for promised, overrides in savings:
        text = plan(capsys, preset, *overrides.split())
        assert hours(text) == float(promised) and "\nFits" in text and "no effect" not in text


def test_settings_that_the_config_would_refuse_are_not_suggested():
    suggested = [settings for settings, _ in faster_settings(*planned("pure_7b", "rollout.top_p=0.9"))]
    assert suggested == []


def test_rollout_ranks_work_beside_the_trainers_only_with_staleness():
    in_turns, at_once = (
        step_time(*planned("pure_7b", "rollout.ranks=4", f"rollout.max_staleness={staleness}")) for staleness in (0, 1)
    )
    assert in_turns.hidden_seconds == 0 < at_once.hidden_seconds
    assert at_once.total < 0.65 * in_turns.total


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["prime_7b", "--response-length", "4000"], "beyond data.max_response_length"),
        (["prime_7b", "--response-length", "40", "rollout.ignore_eos=true"], "rollout.ignore_eos"),
        (["prime_7b", "--pass-rate", "50"], "--pass-rate takes a share"),
        (["prime_7b", "--pass-rate", "0"], "--pass-rate takes a share"),
        (["prime_7b", "--mfu", "nan"], "--mfu takes a share"),
        (["prime_7b", "--train-rows", "9" * 400], "up to a trillion"),
        (["pure_7b", "--pass-rate", "0.5"], "algorithm.filter is none"),
        (["pure_7b", "--train-rows", "100"], "run.total_steps sets"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(capsys, arguments, cause):
    assert cause in plan(capsys, *arguments, status=2)


def test_the_preset_that_follows_no_paper_has_no_faster_setting():
    job, assumed = planned("dapo_30b_a3b", ranks=32)
    seconds = step_time(job, assumed).total
    assert all(time.total > seconds for _, time in faster_settings(job, assumed))

import contextlib
import io
import json
import os
import re
import tempfile
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from prime_megatron.backend import experts, layer_check
from prime_megatron.backend.gpt import Runtime
from prime_megatron.backend.learner import Learner
from prime_megatron.backend.startup import create_mesh
from prime_megatron.config import load_config
from prime_megatron.credit.models import ValueModel
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import join_world
from prime_megatron.doctor import doctor, examination, folders, grading, machine, network, tasks, training
from prime_megatron.doctor.responses import paused_response_faults
from prime_megatron.errors import RunError
from prime_megatron.kernels.choice import Kernels
from prime_megatron.kernels.cpu import elementwise
from prime_megatron.rollout.engines.embedded import EmbeddedEngine
from prime_megatron.rollout.engines.embedded.batch import DecodeRow
from prime_megatron.settings.parallel import ParallelConfig
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.rl import open_trainer
from tests.jobs import Forked
from tests.plan.own_source import OWN_SOURCE
from tests.ranks import on_ranks

on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="breaks a CPU kernel on purpose")


def verdicts(output):
    lines = re.findall(r"^(ok|skipped|warning|FAILED) +(.{26}) (.*)$", output, re.MULTILINE)
    return {name.strip(): (status, detail) for status, name, detail in lines}


def compare_cpu_kernels(**layout):
    reference = Runtime(create_mesh(ParallelConfig(**layout)), torch.float32, Kernels())
    fused = replace(reference, kernels=Kernels(attention="cpu", elementwise="cpu"))
    return layer_check.compare_passes(fused, reference, "the path", "its.switch=off")


def break_a_gradient(monkeypatch):
    right = elementwise.glu_backward
    monkeypatch.setattr(elementwise, "glu_backward", lambda *arguments: 1.2 * right(*arguments))


@on_a_cpu
def test_faults_are_named_and_hide_nothing_else(monkeypatch, capsys):
    break_a_gradient(monkeypatch)
    monkeypatch.setattr(tasks, "runs", lambda *_: {"prime": []})  # two ranks run all three, below
    monkeypatch.setattr(grading, "sandbox_report", lambda: os.listdir("/no such \x1b[2Jfolder"))
    with pytest.raises(RunError, match=r"these checks failed: code sandbox, kernels\.elementwise$"):
        doctor(None, Heartbeat())
    output = capsys.readouterr().out
    found = verdicts(output)
    assert found["torch"][1].startswith(torch.__version__.split("+")[0])
    assert "FileNotFoundError" in found["code sandbox"][1] and "\x1b" not in output
    assert "kernels.elementwise=torch" in found["kernels.elementwise"][1]
    later = ["math verifier", "kernels.attention", "optimizer", "PRIME steps", "PRIME steps with experts"]
    assert "a pause, router replay" in found["PRIME steps with experts"][1]
    assert {found[name][0] for name in later} == {"ok"}


def test_an_engine_that_keeps_its_first_weights_is_found(monkeypatch):
    join_world()
    first, wake = {}, EmbeddedEngine.wake

    def stale(engine, weights):
        wake(engine, ((name, first.setdefault(name, tensor.clone())) for name, tensor in weights))

    monkeypatch.setattr(EmbeddedEngine, "wake", stale)
    with pytest.raises(RunError, match="after an update, the engine's log-probs"):
        training.steps("prime", ["rollout.engine=embedded"], Heartbeat())


def forget_log_probs(patch, start=DecodeRow.start):
    def forgetful(request, seed, begun):
        return start(request, seed, replace(begun, log_probs=[0.0] * len(begun.log_probs)))

    patch.setattr(DecodeRow, "start", forgetful)


def start_over(patch, submit=EmbeddedEngine.submit):
    def anew(engine, request):
        submit(engine, replace(request, begun=(), seeds=[7, 8]) if request.begun else request)

    patch.setattr(EmbeddedEngine, "submit", anew)


def with_experts_changed(change):
    def plant(patch, response=DecodeRow.response.fget):
        changed = property(lambda row: replace(response(row), experts=change(bytes(row.experts), row.finished)))
        patch.setattr(DecodeRow, "response", changed)

    return plant


def ignore_replay(patch, route=experts.route):
    patch.setattr(experts, "route", lambda *given: route(*given[:4]))


def add_in_any_order(patch, forward=experts.MoELayer.forward):
    def rounded_otherwise(layer, *given, **named):
        output, bias = forward(layer, *given, **named)
        return output * (1 + torch.finfo(output.dtype).eps * torch.randint_like(output, 2)), bias

    patch.setattr(experts.MoELayer, "forward", rounded_otherwise)


@on_a_cpu
def test_faults_of_a_paused_engine_and_of_router_replay_are_named():
    join_world()
    planted = {
        "across a pause": forget_log_probs,
        "did not go on from its tokens": start_over,
        "did not report the experts": with_experts_changed(lambda own, finished: own if finished else bytes(len(own))),
        "not those of its tokens": with_experts_changed(lambda own, finished: own[8:] + own[:8] if finished else own),
        "the trainer ignores": ignore_replay,
        "no fixed order": add_in_any_order,
    }
    settings = [*tasks.expert_run(1), "rollout.engine=embedded", "model.dtype=bfloat16"]
    with tasks.tiny_task("grpo", settings, 1) as config, open_trainer(Context(config)) as trainer:
        assert trainer.policy.model.architecture.experts_per_token > 2

        def faults():
            return paused_response_faults(trainer, trainer.generation.engine, 40, 0.1, replays=True)

        assert faults() == []
        for message, plant in planted.items():
            with pytest.MonkeyPatch.context() as patch:
                plant(patch)
                assert [message in fault for fault in faults()] == [True], message


def test_a_source_of_credit_is_tried_with_a_tiny_model_for_each_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN_SOURCE)
    config = load_config("quickstart", ["algorithm.name=grpo", f"credit.own.source={tmp_path}/own.py:Many"])
    join_world()
    overrides = [*tasks.runs(config, 1)["grpo"], "rollout.engine=embedded", "model.dtype=float32"]
    finding = training.steps("grpo", overrides, Heartbeat())
    assert "stand-ins for own.student, own.critic, own.judge on" in finding.detail

    monkeypatch.setattr(ValueModel, "update", lambda *_: {"grad_norm": 0.0})
    with pytest.raises(RunError, match="a source's model got no gradient"):
        training.steps("grpo", overrides, Heartbeat())


def test_the_configs_engine_settings_reach_vllm_with_prompts_longer_than_a_cache_block():
    own = {"kv_cache_dtype": "fp8", "custom_all_reduce": False, "vllm_options": {"block_size": 128}}
    config = load_config("quickstart", [f"rollout={json.dumps(own)}", "actor.tis_imp_ratio_cap=2"])
    _, colocated = tasks.vllm_run(config, 1)
    for overrides in (colocated, tasks.rollout_rank_run(config)):
        with tasks.tiny_task("prime", overrides, 1) as task:
            assert task.rollout.model_dump(include=set(own)) == own
            rows = Path(task.data.train_files[0]).read_text().splitlines()
            assert len({tuple(json.loads(row)["question"].split()[:256]) for row in rows}) == 1 < len(set(rows))


@on_a_cpu
def test_the_layer_check_finds_a_wrong_gradient_behind_right_values(monkeypatch):
    break_a_gradient(monkeypatch)
    with pytest.raises(RunError, match=r"the path differs .* in qwen.'s gradient of .* Set its\.switch=off"):
        compare_cpu_kernels()


def test_the_adam_check_finds_a_lost_step_count(monkeypatch):
    step = Learner.step
    monkeypatch.setattr(Learner, "step", lambda learner, *given: learner.set_updates(0) or step(learner, *given))
    with pytest.raises(RunError, match=r"Adam from \w+ differs"):
        layer_check.check_adam(Runtime(create_mesh(ParallelConfig()), torch.float32, Kernels()))


@pytest.mark.slow
def test_four_ranks():
    job = Forked("doctor", ranks=4).wait()
    assert "No check failed" in job.output and "data 4" in verdicts(job.output)["PRIME steps"][1]


def test_a_config_is_checked_under_its_layout_and_the_output_ends_with_a_block_to_paste(tmp_path):
    job = Forked(
        "doctor", "pure_7b", f"run.dir={tmp_path}/runs/new", "model.dtype=float32", "lora.alpha=8", ranks=2
    ).wait()
    found = verdicts(job.output)
    assert "(tensor 2, pipeline 1, data 1)" in found["PURE steps"][1] and "PRIME steps" not in found
    assert (found["run.dir"][0], found["memory plan"][0], found["shortest packs"][0]) == ("ok", "warning", "ok")
    assert found["settings"] == ("warning", "lora.alpha has no effect: lora.rank is 0.")
    _, block, after = job.output.split("```")
    assert f"torch {torch.__version__}" in block and "memory plan (warning): This run may not fit" in block
    assert len(block.splitlines()) < 12 and not after.strip() and not list(tmp_path.iterdir())
    assert "--nproc 2" in Forked("doctor", "pure_7b").wait(2).output


@pytest.mark.slow
def test_a_config_with_experts_and_lora_is_checked_with_both(tmp_path):
    settings = ["parallel={tensor: 1, expert: 2, context: 2}", "lora.rank=4", "model.dtype=float32"]
    found = verdicts(Forked("doctor", "dapo_30b_a3b", f"run.dir={tmp_path}/new", *settings, ranks=2).wait().output)
    assert found["kernels.experts"][0] == found["DAPO steps"][0] == "ok"
    assert "context 2, data 1; experts over 2" in found["DAPO steps"][1]


@pytest.mark.slow
def test_two_ranks():
    on_ranks(2, two_ranks)


def two_ranks():
    rank, patch = dist.get_rank(), pytest.MonkeyPatch()

    def printed(function):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            function()
        outputs = [None, None]
        dist.all_gather_object(outputs, output.getvalue())
        assert outputs[1] == ""
        return outputs[0]

    output = printed(lambda: doctor(None, Heartbeat()))
    found = verdicts(output)
    assert "No check failed" in output
    assert float(found["all-reduce in a node"][1].split()[0]) > 0
    assert found["all-reduce between nodes"][0] == "skipped"
    for name, layout in {"PRIME": "data 2", "PURE": "tensor 2", "DAPO": "pipeline 2"}.items():
        assert found[f"{name} steps"][0] == "ok" and layout in found[f"{name} steps"][1]
    assert "experts over 2" in found["PRIME steps with experts"][1]

    for layout in ({}, {"tensor": 2}, {"pipeline": 2}):
        assert "matches" in compare_cpu_kernels(**layout)

    checks = examination.Examination(Heartbeat())
    patch.setenv("GROUP_RANK", str(rank))
    assert network.within_nodes(torch.device("cpu"), checks.gather).status == "skipped"
    assert "over 2 ranks on 2 nodes" in network.between_nodes(torch.device("cpu"), checks.gather).detail

    with tempfile.TemporaryDirectory() as own:
        patch.chdir(own)
        assert folders.shared_run_folder(Path("runs/x"), checks.gather).status == "ok"  # one machine: one file system
        patch.setattr(os.path, "exists", lambda _: rank == 0)
        assert "rank 1 does not see" in folders.shared_run_folder(Path("runs/x"), checks.gather).detail
        patch.undo()

    patch.setattr("platform.python_version", lambda: f"3.{11 + rank}")
    assert machine.package("python", checks.gather) == ("FAILED", "the ranks differ: 3.11 on rank 0, 3.12 on rank 1")
    output = printed(lambda: checks.check("alone", lambda: examination.Finding("ok", str(1 / (1 - rank)))))
    assert verdicts(output)["alone"][1].startswith("on rank 1: ZeroDivisionError")

    # Rank 1 fails before a collective in which rank 0 waits for it.
    patch.setattr(examination, "_WAIT_FOR_THE_OTHERS", timedelta(seconds=0.2))
    if rank == 1:
        with pytest.raises(RunError, match=r"did not all come to the end.*On rank 1: ZeroDivisionError"):
            checks.check_together("together", lambda: 1 / 0)
    dist.barrier()
    if rank == 0:
        dist.barrier(checks._verdicts)  # rank 1's is still open
    dist.barrier()

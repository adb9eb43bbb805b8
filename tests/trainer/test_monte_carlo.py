"""Completions by the live policy, and the Monte Carlo advantages that are made of them."""

import math
import signal
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from prime_megatron.config import load_config
from prime_megatron.credit.monte_carlo import choose_cuts
from prime_megatron.errors import UserError
from prime_megatron.trainer.completions import Completer
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.rl import open_trainer
from prime_megatron.workers.policy import PolicyOutputs
from tests.faults import fault, send
from tests.jobs import train
from tests.rollouts import first_rollout
from tests.toy import make_toy, read_metrics, read_weights, train_toy

VINEPPO = ["algorithm.name=vineppo", "data.val_files=[]", "credit.monte_carlo={completions: 3, max_cuts: 2}"]
TURNS = [f"rollout={{environment: '{Path(__file__).with_name('environments.py')}:Tireless', max_turns: 4}}"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("monte_carlo"))


@contextmanager
def first_step(toy, *overrides):
    """Gives the trainer, the source, and its batch."""
    with open_trainer(Context(load_config(str(toy), [*VINEPPO, *overrides]))) as trainer:
        batch = first_rollout(trainer).batch
        trainer.sources.begin_step(1, batch, PolicyOutputs(trainer.policy, batch, with_entropy=False))
        yield trainer, trainer.sources.all[0].source, trainer.sources._batches["monte_carlo"]


def test_the_advantages_equal_a_plain_loop_across_replies(toy):
    with first_step(toy, *TURNS, "data.max_response_length=60") as (trainer, source, batch):
        engine, submitted, acc = trainer.generation.engine, [], {}
        submit, complete = engine.submit, source.policy.complete

        def recording(batch, rows, lengths, n):
            result = complete(batch, rows, lengths, n)
            acc.update(zip(zip(rows, lengths, strict=True), result.tolist(), strict=True))
            return result

        engine.submit = lambda request: submitted.append(request) or submit(request)
        source.policy.complete = recording
        ours = source.advantages(batch)

    after_a_reply = 0
    for (row, length), request in zip(acc, submitted, strict=True):
        transcript, begun = batch.ragged.transcript(row), request.begun[0]
        end = len(begun.token_ids)
        assert request.prompt_ids == batch.ragged.prompts[row // batch.n].token_ids
        assert begun.token_ids == list(transcript.token_ids[:end]) and transcript.is_own[end]
        assert begun.transcript.is_own.sum() == transcript.is_own[:end].sum() == length
        after_a_reply += end > 0 and not transcript.is_own[end - 1]
    for row, length in enumerate(batch.mask.sum(1).tolist()):
        cuts = [at for own, at in acc if own == row and at]
        assert len(cuts) == min(2, batch.step_ends[row].sum() - 1) and all(batch.step_ends[row, at - 1] for at in cuts)
        values = {0: sum(acc[row - row % batch.n, 0]) / 3, length: float(batch.acc[row])}
        values |= {at: sum(acc[row, at]) / 3 for at in cuts}
        for token in range(length):
            before, after = max(at for at in values if at <= token), min(at for at in values if at > token)
            assert ours[row, token] == pytest.approx(values[after] - values[before], abs=1e-6)
    assert after_a_reply and ours.any()


def test_the_error_falls_as_the_root_of_the_number_of_completions(tmp_path):
    """The policy draws each of its 13 tokens equally often, four times, so a value can be counted out."""
    toy = make_toy(tmp_path)
    tensors = load_file(file := tmp_path / "model/model.safetensors")
    save_file(tensors | {"lm_head.weight": torch.zeros_like(tensors["lm_head.weight"])}, file, {"format": "pt"})
    settings = ["rollout={ignore_eos: true, n: 12}", "data.max_response_length=4"]
    with first_step(toy, *settings) as (trainer, source, batch):
        a, b = (trainer.inputs.tokenizer.encode(letter)[0] for letter in "ab")

        def value(prefix):
            lead, chances = prefix.count(a) - prefix.count(b), {1: 1 / 13, -1: 1 / 13, 0: 11 / 13}
            endings = product(chances, repeat=4 - len(prefix))
            return sum(math.prod(map(chances.get, ending)) for ending in endings if lead + sum(ending) > 0)

        rows, lengths = list(range(48)), [row % 3 for row in range(48)]
        true = torch.tensor([value(batch.tokens[row, : lengths[row]].tolist()) for row in rows])
        for k in (2, 32):
            errors = source.policy.complete(batch, rows, lengths, k).mean(1) - true
            binomial = math.sqrt((true * (1 - true)).mean() / k)
            assert math.sqrt(errors.square().mean()) == pytest.approx(binomial, rel=0.3)
        expected = {"rollout/completions": 48 * 34, "rollout/completion_tokens": 48 * 34 * 3}
        assert trainer.sources.end_step() == expected

        assert source.policy.complete(batch, torch.arange(48), [4] * 48, 2).T.tolist() == [batch.acc.tolist()] * 2
        for arguments, message in [
            (([0], [5], 1), "row 0 has 4 tokens"),
            (([48], [0], 1), "no row 48"),
            (([0, 1], [0], 1), "2 rows and 1 lengths"),
            (([0], [0.5], 1), "lengths must be"),
            (([0], [0], 0), "n must be"),
        ]:
            with pytest.raises(UserError, match=message):
                source.policy.complete(batch, *arguments)


@pytest.mark.parametrize(
    ("ends", "most", "cuts"),
    [([4], 3, []), ([1, 4, 9], 5, [2, 5]), ([1, 4, 9], 0, []), (list(range(9, 100, 10)), 4, [20, 40, 60, 80])],
)
def test_cuts_are_spread_evenly_over_the_steps(ends, most, cuts):
    assert choose_cuts(ends, most) == cuts


@pytest.mark.slow
def test_any_layout_and_rollout_ranks_give_one_ranks_result_across_resumes(toy, tmp_path):
    """The first job is asked to stop during the second step's completions, and abandons that step."""
    one = train_toy(toy, tmp_path / "one", *VINEPPO, "run.total_steps=4")
    layouts = ["parallel.tensor=2", "parallel.pipeline=2", "parallel.tensor=1", "rollout.ranks=1"]
    for step, layout in enumerate(layouts, 1):
        stop = [fault("rollout", 4, send, signal.SIGTERM)] if step == 1 else []
        steps = f"run.total_steps={4 if stop else step}"
        train(toy, tmp_path / "two", *VINEPPO, layout, steps, ranks=2, faults=stop).wait()
        assert len(read_metrics(tmp_path / "two")) == step
    for ours, theirs in zip(read_metrics(tmp_path / "two"), read_metrics(one), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-5) and ours["actor/grad_norm"] > 0
        assert ours["rollout/tokens"] > ours["rollout/completion_tokens"] > 0
    torch.testing.assert_close(read_weights(tmp_path / "two/model"), read_weights(one / "model"), rtol=0, atol=2e-5)


def test_a_stop_during_completions_takes_the_step_back_and_the_run_resumes_exactly(toy, tmp_path, monkeypatch):
    settings = [*VINEPPO, "rollout={max_staleness: 1, max_sequences: 24}", "run.total_steps=3"]
    unbroken, run, complete = train_toy(toy, tmp_path / "unbroken", *settings), tmp_path / "run", Completer.complete

    def stop_in_the_second_step(completer, *arguments):
        if completer._step == 2:
            (run / "STOP").touch()
        return complete(completer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Completer, "complete", stop_in_the_second_step)
        [first] = read_metrics(train_toy(toy, run, *settings))
    assert first["rollout/carried_groups"] > 0
    assert read_metrics(train_toy(toy, run, *settings)) == read_metrics(unbroken)
    torch.testing.assert_close(read_weights(run / "model"), read_weights(unbroken / "model"), rtol=0, atol=0)


LATE = """
import pathlib
from prime_megatron import CreditSource

class Late(CreditSource):
    def advantages(self, batch):
        return batch.mask.float()

    def learn(self, batch):
        (pathlib.Path(__file__).parent / "run/STOP").touch()
        self.log(value=self.policy.complete(batch, [0], [0], 2).mean())
"""


def test_a_stop_waits_for_completions_once_a_model_has_changed(toy, tmp_path):
    (tmp_path / "late.py").write_text(LATE)
    settings = ["algorithm.name=rloo", "data.val_files=[]", f"credit.late.source={tmp_path / 'late.py'}:Late"]
    [record] = read_metrics(train_toy(toy, tmp_path / "run", *settings))
    assert record["rollout/completions"] == 2 and (tmp_path / "run/checkpoints/step_000001").exists()


@pytest.mark.slow
def test_when_a_rollout_rank_dies_during_completions_the_last_whole_step_is_saved(toy, tmp_path):
    kill = fault("rollout", 4, send, signal.SIGKILL, 1)
    job = train(toy, tmp_path / "run", *VINEPPO, "rollout.ranks=1", ranks=2, faults=[kill]).wait(None)
    assert job.statuses == [1, -signal.SIGKILL] and "Stopped after step 1" in job.text and "Traceback" not in job.text
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_000001"]
    resumed, unbroken = (read_weights(train_toy(toy, tmp_path / name, *VINEPPO) / "model") for name in ("run", "one"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=2e-5)

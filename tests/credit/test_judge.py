"""The judge against a real HTTP server on loopback, which these tests start."""

import json
import random
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from prime_megatron.config import load_config
from prime_megatron.config.sources import create_sources
from prime_megatron.credit import judge_client as judge_module
from prime_megatron.credit.judge import Judge
from prime_megatron.credit.judge_client import read_verdict
from prime_megatron.data.steps import Steps
from prime_megatron.errors import RunError, UserError
from prime_megatron.rollout.sampler import Sampler
from tests.jobs import train, wait_until
from tests.ranks import on_ranks
from tests.toy import make_toy, read_metrics, read_weights, train_toy

pytest.importorskip("openai")
KEY = "sk-made-up-for-this-test"


@contextmanager
def serving(answer):
    """`answer(message)` gives the judge's text, or a status and a body. Yields the URL and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"path": self.path, "authorization": self.headers["Authorization"]})
            result = answer(body["messages"][0]["content"])
            if isinstance(result, str):
                result = 200, {"choices": [{"finish_reason": "stop", "message": {"content": result}}]}
            content = json.dumps(result[1]).encode()
            self.send_response(result[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):
            """A client that has timed out has hung up."""

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def faults_b(message):
    wrong = [number for number, text in re.findall(r"(?s)Step (\d+): (.*?)(?=\n\n|$)", message) if text.startswith("b")]
    return f"I checked.\n**Wrong steps:** {', '.join(wrong) or 'none'}."


def batch_of(responses, n):
    """Each response is a list of steps, and each character a token."""
    lengths = torch.tensor([len("".join(steps)) for steps in responses])
    ends = [(torch.tensor([*map(len, steps)]).cumsum(0) - 1).tolist() for steps in responses]
    return SimpleNamespace(
        steps=[Steps(row, steps, []) for row, steps in zip(ends, responses, strict=True)],
        mask=torch.arange(lengths.max()) < lengths[:, None],
        questions=["{steps}?"] * len(responses),
        ground_truths=["7"] * len(responses),
        n=n,
        beat=lambda: None,
    )


@pytest.fixture(autouse=True)
def one_rank(monkeypatch, request):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    if "toy" not in request.node.name:
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 1)


def test_wrong_steps_are_penalised_and_a_failure_gives_no_credit(monkeypatch):
    def answer(message):
        return (400, {}) if "refuse" in message else "Hmm." if "mumble" in message else faults_b(message)

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    responses = [["aa", "b", "a"], ["aaaa"], ["refuse"], ["bb"], ["mumble"], ["a", "b"]]
    with serving(answer) as (url, requests):
        judge = Judge(base_url=url, model="m", prompt="{question} {ground_truth} {x}\n{steps}", request={"seed": 1})
        advantages = judge.advantages(batch_of(responses, n=3))
    expected = torch.zeros(6, 6)
    expected[0, :4], expected[1, :4] = torch.tensor([1, 1, -7, 1]) / 8, 1 / 8
    expected[3, :2], expected[5, :2] = -1 / 4, torch.tensor([3, -1]) / 4
    torch.testing.assert_close(advantages, expected)
    assert judge.logged == {"calls": 6, "failed_calls": 1, "unreadable": 1, "wrong_tokens": pytest.approx(1 / 3)}
    for sent in requests:
        assert (sent["path"], sent["model"], sent["seed"]) == ("/v1/chat/completions", "m", 1)
        assert sent["messages"][0]["content"].startswith("{steps}? 7 {x}\nStep 1: ")
        assert KEY not in sent["authorization"]  # OpenAI's key goes to no other server


def test_votes_are_made_side_by_side_up_to_the_limit():
    together, texts, under_way = threading.Barrier(4, timeout=30), ["1", "1", "1, 2", "none"] * 2, []

    def answer(_):
        under_way.append(len(requests))
        together.wait()
        return f"Wrong steps: {texts.pop()}"

    with serving(answer) as (url, requests):
        advantages = Judge(base_url=url, model="m", votes=8, concurrency=4).advantages(batch_of([["a", "a"]], n=1))
    assert advantages.tolist() == [[-0.25, 0.25]] and max(under_way[:4]) == 4


def test_the_rate_limit_spaces_the_calls(monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(judge_module, "time", SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setattr(judge_module, "asyncio", SimpleNamespace(**vars(judge_module.asyncio) | {"sleep": sleep}))
    with serving(faults_b) as (url, _):
        judge = Judge(base_url=url, model="m", votes=2, requests_per_minute=30)
        for _ in range(2):  # the limit holds from one step to the next
            judge.advantages(batch_of([["a"]], n=1))
    assert [later - earlier for earlier, later in pairwise(waits)] == [2, 2, 2]


def test_a_busy_server_is_asked_again_without_a_draw_from_the_shared_generator(monkeypatch):
    monkeypatch.setattr(judge_module, "FIRST_RETRY_SECONDS", 0)
    answers, state = ["Wrong steps: 1", (503, {}), (429, {})], random.getstate()
    with serving(lambda _: answers.pop() if answers else (503, {})) as (url, requests):
        assert Judge(base_url=url, model="m").advantages(batch_of([["a", "a"]], n=1)).tolist() == [[-0.5, 0.5]]
        with pytest.raises(RunError, match="answered 503"):
            Judge(base_url=url, model="m", retries=1).advantages(batch_of([["a"]], n=1))
    assert len(requests) == 3 + 2 and random.getstate() == state


def test_a_previewed_group_is_judged_once_in_whichever_step_has_it():
    first, second = batch_of([["a", "b"]] * 2, n=2), batch_of([["b", "a"], ["aa"]], n=2)
    with serving(faults_b) as (url, requests):
        expected = [Judge(base_url=url, model="m").advantages(each) for each in (first, second)]
        requests.clear()
        judge = Judge(base_url=url, model="m")
        judge.preview(second)
        torch.testing.assert_close([judge.advantages(each) for each in (first, second)], expected)
    assert len(requests) == 4 and "judge" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ((401, {"error": f"bad key {KEY}"}), r"answered 401: .*bad key \[key\]"),
        ((200, {"detail": "hello"}), "no chat completion"),
        ((200, {"choices": [{"finish_reason": "length", "message": {"content": "Wrong steps: 1"}}]}), "out of tokens"),
        (None, "longer than timeout_seconds"),
    ],
)
def test_a_judge_that_mostly_fails_stops_the_run_early(monkeypatch, result, cause):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setattr(judge_module, "FAILURES_AT_START", 2)
    over = threading.Event()
    with serving(lambda _: result or (over.wait(30) and "")) as (url, requests):
        seconds = 30 if result else 0.1
        judge = Judge(base_url=url, model="m", api_key_env="JUDGE_KEY", concurrency=1, timeout_seconds=seconds)
        with pytest.raises(RunError, match=f"no verdict in 2 of 2 calls.*{cause}"):
            judge.advantages(batch_of([["a"]] * 10, n=2))
        over.set()
    assert len(requests) <= 2 and all(sent["authorization"] == f"Bearer {KEY}" for sent in requests)


@pytest.mark.parametrize(
    ("text", "wrong"),
    [
        ("Wrong steps: 1\nNo, wait.\nwrong step: Step 2 and step 3.", {1, 2}),
        ("**Wrong steps**: [1, 3]", {0, 2}),
        ('"Wrong steps: None"', set()),
        ("<think>Wrong steps: 1</think>All fine.", None),
        *((f"Wrong steps: {listed}", None) for listed in ("", "0", "4", "1-3", "not 2", "none but 2", "1.5")),
    ],
)
def test_reading_a_verdict(text, wrong):
    assert read_verdict(text, steps=3) == wrong


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (f"api_key={KEY}", "no option api_key"),
        (f"api_key_env={KEY}", "not the key itself"),
        (f"base_url=http://me:{KEY}@127.0.0.1/v1", "no password"),
        ("prompt=Judge it.", "needs {steps}"),
    ],
)
def test_bad_options_are_refused_without_showing_a_key(option, message):
    options = ["source=judge", "model=m", "base_url=http://127.0.0.1/v1", option]
    with pytest.raises(UserError, match=message) as refusal:
        create_sources(load_config("quickstart", [f"credit.judge.{each}" for each in options]))
    assert KEY not in str(refusal.value)


def judged(url):
    options = ["source=judge", "model=m", f"base_url={url}", "api_key_env=JUDGE_KEY"]
    return ["algorithm.name=rloo", *(f"credit.judge.{each}" for each in options)]


def test_a_toy_run_trains_on_the_verdicts_and_keeps_no_key(tmp_path, monkeypatch):
    toy = make_toy(tmp_path)
    with serving(faults_b) as (url, requests):
        with pytest.raises(UserError, match="JUDGE_KEY, which is not set"):
            train_toy(toy, tmp_path / "refused", *judged(url))
        monkeypatch.setenv("JUDGE_KEY", KEY)
        run = train_toy(toy, tmp_path / "run", *judged(url))
    steps = [record for record in read_metrics(run) if "credit/judge/calls" in record]
    assert [record["credit/judge/calls"] for record in steps] == [16, 16] and len(requests) == 32
    assert all(record["credit/judge/advantage_std"] > 0 for record in steps)
    assert not [file for file in run.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_in_a_toy_run_the_judge_is_asked_during_generation_and_only_about_kept_groups(tmp_path, monkeypatch):
    """Generation goes on only once the judge has got every group that was kept so far."""
    monkeypatch.setenv("JUDGE_KEY", KEY)
    advance, preview, previews, asked_while_generating = Sampler._advance, Judge.preview, [], set()

    def advance_after_the_judge(sampler):
        wait_until(lambda: len(requests) == 4 * len(previews), seconds=60)
        if sampler._generating:
            asked_while_generating.add(len(requests))
        advance(sampler)

    monkeypatch.setattr(Judge, "preview", lambda judge, group: previews.append(group) or preview(judge, group))
    monkeypatch.setattr(Sampler, "_advance", advance_after_the_judge)
    settings = ["algorithm.filter=mixed", "rollout.max_sequences=4", "run.total_steps=1"]
    settings += ["data={val_files: [], prompts_per_step: 8}"]
    with serving(faults_b) as (url, requests):
        [record] = read_metrics(train_toy(make_toy(tmp_path), tmp_path / "run", *judged(url), *settings))
    assert record["filter/drawn"] > 8 and len(requests) == record["credit/judge/calls"] == 32
    assert len(previews) == 8 and len(asked_while_generating - {0, 32}) > 1


def in_layouts(toy, folder, url):
    with patch.object(Judge, "preview", autospec=True, side_effect=Judge.preview) as preview:
        for name, layout in {"tp": ["parallel.tensor=2"], "pp": ["parallel.pipeline=2"], "dp": []}.items():
            train_toy(toy, f"{folder}/{name}", *judged(url), *layout)
    assert preview.call_count == (3 * 8 if torch.distributed.get_rank() == 0 else 0)


@pytest.mark.slow
def test_the_toy_gives_one_ranks_result_in_any_layout_and_after_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    toy = make_toy(tmp_path)
    with serving(faults_b) as (url, requests):
        expected = read_weights(train_toy(toy, tmp_path / "one", *judged(url)) / "model")
        train_toy(toy, tmp_path / "resumed", *judged(url), "run.total_steps=1")
        resumed = read_weights(train_toy(toy, tmp_path / "resumed", *judged(url)) / "model")
        on_ranks(2, in_layouts, toy, tmp_path, url)
        train(toy, tmp_path / "apart", *judged(url), "rollout.ranks=1", ranks=2, variables={"JUDGE_KEY": KEY}).wait()
    assert len(requests) == 6 * 32  # no rank repeats another's calls, and no batch those of a preview
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    for name in ("tp", "pp", "dp", "apart"):
        torch.testing.assert_close(read_weights(tmp_path / name / "model"), expected, rtol=0, atol=1e-5)

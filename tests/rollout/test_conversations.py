"""Rollouts under real chat templates, with a scripted model and the real sampler, Python tool and grader."""

import json
from contextlib import closing

import pytest

from prime_megatron.config import load_config
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.demonstrations import Demonstrations
from prime_megatron.data.examples import ExampleEncoder
from prime_megatron.data.stream import PromptStream
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import join_world
from prime_megatron.errors import UserError
from prime_megatron.rewards.grading import Grader
from prime_megatron.rewards.sandbox import sandbox_report
from prime_megatron.rollout.engines.interface import CacheUse, Response
from prime_megatron.rollout.sampler import Sampler
from prime_megatron.rollout.sampling import sample_validation, with_environment
from prime_megatron.rollout.sections import RolloutSections
from prime_megatron.settings.reward import RewardConfig
from tests.chat import MODELS, chat_tokenizer, real_tokenizer

pytestmark = pytest.mark.skipif(sandbox_report()[0] == "none", reason="needs a sandbox")

QUESTION = {"role": "user", "content": "What is 3**9?"}
DRAFT = "Perhaps\n```python\nprint(0)\n```\nNo."
OPENS = "{% for message in messages %}{{ message.content }}{% endfor %}<think>\n"
HINTS = """
class Hints:
    def step(self, text):
        return "Higher." if "19683" not in text else None
"""


class Scripted:
    """An engine whose model writes the given turns, one token at a time, until something stops it."""

    replica, replicas, leads, reproducible = 0, 1, True, True

    def __init__(self, turns, tokenizer):
        self._turns, self._requests = [tokenizer.encode(turn) for turn in turns], []
        self.submit = self._requests.append

    def advance(self):
        finished = {request.id: [self._go_on(request)] for request in self._requests}
        self._requests.clear()
        return finished

    def _go_on(self, request):
        (begun,), sampling = request.beginnings, request.sampling
        ids, start = list(begun.token_ids), len(begun.token_ids)
        for token in self._turns[len(begun.turns.replies)]:
            ids.append(token)
            if token in sampling.stop_ids or (sampling.stop_strings and sampling.stop_strings.reached(ids, start)):
                break
        return Response(ids, [0.0] * len(ids), truncated=False)

    def room(self):
        return 1

    def take_cache_use(self):
        return CacheUse()

    def abort(self, ids):
        pass

    def close(self):
        pass


@pytest.fixture(scope="module")
def grader():
    join_world()
    with Grader(RewardConfig(workers=1), needs_code=False) as grader:
        yield grader


@pytest.fixture
def roll_out(grader, tmp_path):
    def roll_out(tokenizer, turns, *overrides, **columns):
        """Return the config, the prompt, the response and its accuracy."""
        (tmp_path / "val.jsonl").write_text(json.dumps({"prompt": [QUESTION], "answer": "19683"} | columns))
        data = "data={max_prompt_length: 5000, max_response_length: 5000}"
        config = load_config("quickstart", [data, "rollout.environment_workers=1", "eval.n=1", *overrides])
        stream = PromptStream(Dataset.load([f"{tmp_path}/val.jsonl"], config.data), tokenizer, config.prompting, None)
        sections = RolloutSections.of(config)
        with closing(with_environment(Scripted(turns, tokenizer), sections, tokenizer)) as engine:
            sampler = Sampler(engine, grader, tokenizer, Heartbeat(), lambda: False)
            (group,) = sample_validation(sampler, sections, stream, keep_tokens=True)
        return config, group.prompt, group.tokens.responses()[0], group.grades[0].acc

    return roll_out


def assert_sft_has_the_same_tokens(messages, tokenizer, config, prompt, response, file):
    file.write_text(json.dumps({"messages": [QUESTION, *messages]}))
    rows = Demonstrations([str(file)], config.data)
    example = ExampleEncoder(tokenizer, config.prompting, config.rollout).encode(rows, 0)
    assert tokenizer.decode_all(example.response.token_ids) == tokenizer.decode_all(response.token_ids)
    assert (example.prompt, example.response.token_ids) == (prompt.token_ids, response.token_ids)
    assert example.response.is_own.tolist() == response.transcript.is_own.tolist()


@pytest.mark.parametrize("model", MODELS)
def test_a_call_of_python_is_graded_right_and_sft_has_the_same_tokens(roll_out, tmp_path, model):
    tokenizer, end = real_tokenizer(tmp_path / "model", model), MODELS[model][2]
    call = {"name": "python", "arguments": {"code": "print(3**9)"}}
    parameter = "<parameter=code>\nprint(3**9)\n</parameter>"
    written = {
        "qwen3-coder": f"<tool_call>\n<function=python>\n{parameter}\n</function>\n</tool_call>",
        "r1-distill": "```python\nprint(3**9)\n```\nThis is never written.",
        "mistral-nemo": "```python\nprint(3**9)\n```\nThis is never written.",
    }.get(model, f"<tool_call>\n{json.dumps(call)}\n</tool_call>")
    openings = {"qwq": ("", ""), "r1-distill": ("", "<think>\n")}.get(model, ("<think>\n", "<think>\n"))
    turns = [
        f"{openings[0]}{DRAFT}\n</think>\n\n{written}{end}",
        f"{openings[1]}So.\n</think>\n\n\\boxed{{19683}}{end}",
    ]
    form = "code_block" if model == "mistral-nemo" else "auto"
    *rollout, acc = roll_out(tokenizer, turns, f"rollout={{environment: python, tool_format: {form}}}")
    messages = [
        {"role": "assistant", "reasoning_content": DRAFT, "tool_calls": [{"function": call, "id": "call_1"}]},
        {"role": "tool", "content": "19683", "tool_call_id": "call_1"},
        {"role": "assistant", "reasoning_content": "So.", "content": "\\boxed{19683}"},
    ]
    assert acc == 1
    assert_sft_has_the_same_tokens(messages, tokenizer, *rollout, tmp_path / "sft.jsonl")


@pytest.mark.parametrize("model", MODELS)
def test_so_it_has_for_a_dialogue_with_an_environment(roll_out, tmp_path, model):
    (tmp_path / "hints.py").write_text(HINTS)
    tokenizer, answers = real_tokenizer(tmp_path / "model", model), ["\\boxed{9}", "\\boxed{19683}"]
    opening = "" if model in ("qwq", "r1-distill") else "<think>\n"
    turns = [f"{opening}Hm.\n</think>\n\n{answer}{MODELS[model][2]}" for answer in answers]
    *rollout, acc = roll_out(tokenizer, turns, f"rollout.environment={tmp_path}/hints.py:Hints")
    first, last = ({"role": "assistant", "content": f"<think>\nHm.\n</think>\n\n{answer}"} for answer in answers)
    assert acc == 1
    assert_sft_has_the_same_tokens(
        [first, {"role": "user", "content": "Higher."}, last], tokenizer, *rollout, tmp_path / "a.jsonl"
    )


@pytest.mark.parametrize(
    ("turns", "replies", "acc"),
    [
        (["Hm.</think>```python\n3**9\n```", "\\boxed{19683}<|im_end|>"], 1, 1),
        (["Hm.</think>```python\n3**9\n```", "<think>\\boxed{19683}<|im_end|>"], 1, 0),
        (["```python\n3**9\n```\\boxed{19683}<|im_end|>"], 0, 0),
    ],
)
def test_thinking_that_the_template_opened_ends_once(roll_out, tmp_path, turns, replies, acc):
    _, _, response, graded = roll_out(chat_tokenizer(tmp_path / "model", OPENS), turns, "rollout.environment=python")
    assert (len(response.turns.replies), graded) == (replies, acc)


@pytest.mark.parametrize(("last", "acc"), [("</think>\\boxed{19683}", 1), ("\\boxed{19683}", 0)])
def test_thinking_goes_on_after_a_stop_string(roll_out, tmp_path, last, acc):
    (tmp_path / "hints.py").write_text(HINTS)
    own = f"rollout={{environment: '{tmp_path}/hints.py:Hints', stop: ['</ask>']}}"
    assert roll_out(chat_tokenizer(tmp_path / "model", OPENS), ["9?</ask>", f"{last}<|im_end|>"], own)[-1] == acc


def test_the_blocks_of_a_code_problem_are_not_calls(roll_out, tmp_path):
    tokenizer, turn = chat_tokenizer(tmp_path / "model", None), "```python\n1\n```\nor\n```python\n2\n```<|im_end|>"
    _, _, response, _ = roll_out(tokenizer, [turn], "rollout.environment=python", ability="code")
    assert tokenizer.decode_all(response.token_ids) == turn


def test_a_template_whose_calls_would_never_run_points_to_code_blocks(tmp_path):
    config = load_config("quickstart", ["rollout.environment=python"])
    with pytest.raises(UserError, match=r"\[TOOL_CALLS\].*rollout\.tool_format=code_block"):
        TurnFormat(real_tokenizer(tmp_path, "mistral-nemo"), config.prompting, config.rollout)

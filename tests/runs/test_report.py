import json
import re

import pytest

from prime_megatron.errors import UserError
from prime_megatron.runs.report import write_report
from prime_megatron.runs.report.contents import SHARING_RUNS
from prime_megatron.runs.samples import (
    SampledGroup,
    SampledReply,
    SampledResponse,
    SampledStep,
    sample_files,
    save_samples,
)
from tests.runs.folders import HOSTILE, UNPRINTABLE, small_group, write_long_run, write_run


@pytest.fixture(scope="module")
def long_report(tmp_path_factory):
    folder = write_long_run(tmp_path_factory.mktemp("long") / "run", responses=6, saves=1000)
    write_report([folder], folder / "report.html")
    return folder / "report.html"


def page_data(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text())[1])["runs"]


def short_run(folder, steps=3):
    times = {"time/step": 10.0, "time/rollout": 6.0, "time/policy_update": 3.0}
    return write_run(folder, [{"step": step, "reward/acc": step / 10, **times} for step in range(1, steps + 1)])


def test_what_is_not_a_run_is_refused(tmp_path):
    run, out = short_run(tmp_path / "run"), tmp_path / "report.html"
    (tmp_path / "empty").mkdir()
    for folders, message in [
        ([tmp_path / "missing"], "missing is not a folder"),
        ([run, tmp_path / "empty"], "not a run's folder"),
        ([], "from 1 to"),
    ]:
        with pytest.raises(UserError, match=message):
            write_report(folders, out)
    assert not out.exists()


def test_a_long_run_is_small_and_keeps_its_spike_and_its_answers(long_report):
    assert long_report.stat().st_size < 10_000_000
    [run] = page_data(long_report)
    norm = run["curves"]["actor/grad_norm"]
    assert len(norm["x"]) < 2000 and norm["x"][-1] == 10_000
    assert 0 <= norm["x"][norm["high"].index(987.0)] - 4321 < norm["span"]
    assert [run["samples"][index]["step"] for index in (0, -1)] == [10, 10_000]
    oldest, newest = (run["samples"][index]["groups"][0]["responses"][0] for index in (0, -1))
    assert len(newest["pieces"]) == 20_000
    assert oldest["omitted"] and len(oldest["pieces"]) + oldest["omitted"] == 20_000
    assert (oldest["pieces"][0], oldest["pieces"][-1]) == (" w0", " w19999")
    assert oldest["advantages"][-1] == newest["advantages"][-1]


def test_the_size_holds_for_many_wordy_runs(tmp_path):
    text = "<語" * 30_000  # each character is escaped to six
    group = SampledGroup(text, text, text, [SampledResponse([text[:20]] * 2000, 0, 0, False, [0.0] * 2000)])
    runs = []
    for index in range(SHARING_RUNS):
        runs.append(
            run := write_run(tmp_path / str(index), [{"step": 1} | {f"{text[:150]}{n}": 1 for n in range(500)}])
        )
        (run / "config.yaml").write_text(f"model: {text[:19_000]}")
        (run / "warnings.jsonl").write_text((json.dumps({"step": 1, "message": text[:1000]}) + "\n") * 50)
        save_samples(run, 1, [group])
    write_report(runs, tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 10_000_000
    assert all(run["samples"] and run["warnings"] and run["curves"] for run in page_data(tmp_path / "report.html"))


def test_curves_and_phases(show, tmp_path):
    page = show(short_run(tmp_path / "run"))
    assert page.each("figcaption") == ["Training accuracy30.0%", "Seconds per step10"]
    heights = page.each(".chart .curve", "[...node.points].map(point => point.y)")[0]
    assert heights[0] > heights[1] > heights[2]
    assert page.hover(".chart svg") == "step 1\n10.0%"
    assert page.each("#time .row > span") == ["rollout 6 s, 60.0%", "policy update 3 s, 30.0%", "other 1 s, 10.0%"]


def test_tokens_are_coloured_by_their_credit(show, tmp_path):
    run = short_run(tmp_path / "run")
    save_samples(run, 3, [small_group()])
    page = show(run)

    def signs():
        colours = page.each(".token", "getComputedStyle(node).backgroundColor.match(/[0-9.]+/g).map(Number)")
        return [0 if alpha == 0 else 1 if blue > red else -1 for red, _, blue, alpha in colours]

    assert page.each(".token") == ["2", " apples", "", "3"]
    assert signs() == [-1, 1, 0, 1]
    assert page.hover(".token:nth-child(2)") == 'token 2 " apples"\nprocess reward +0.125\nadvantage +1.5'
    page.choose("Colour by", 1)
    assert signs() == [1, 1, 0, -1]
    assert page.each(".legend") == ["-1.5 or less+1.5 or more"]


def test_steps_show_their_score_and_weight(show, tmp_path):
    run = short_run(tmp_path / "run")
    steps = [SampledStep(1, 0.9, 0.05), SampledStep(2, -0.4, 0.95)]
    response = SampledResponse(["So", ".\n\n", "No"], 0, 0, False, [1.0] * 3, [0.0, 0.045, -0.38], steps)
    save_samples(run, 1, [SampledGroup("Why?", "logic", "", [response, SampledResponse([], 0, -1, False, [])])])
    page = show(run)
    rows = page.each(".step:not(.heading)", "[...node.children].map(cell => cell.textContent)")
    assert rows == [["1", "+0.90", "0.05", "So.\n\n"], ["2", "-0.40", "0.95", "No"]]
    assert "An empty response" in page.each(".response")[1]


def test_a_preview_shows_the_score_of_the_step_that_it_stops_in(show, tmp_path):
    run = short_run(tmp_path / "run")
    response = SampledResponse([" a"] * 1300, 0, 0, False, [1.0] * 1300, None, [SampledStep(1299, -0.5, 1.0)])
    save_samples(run, 1, [SampledGroup("Why?", "logic", "1", [response])])
    page = show(run)
    assert page.each(".response button") == ["Show the other 100 tokens"]
    assert page.each(".score") == ["-0.50"]


def test_text_stays_text(show, tmp_path):
    text = HOSTILE + UNPRINTABLE + "é語👍"
    shown = HOSTILE + r"\u{1b}[2J\u{0}\u{d}\u{9b}\u{202e}\u{2066}\u{2028}\u{d800}é語👍"
    run = write_run(tmp_path / "<img src=x>\udcff", [{"step": 1, text: 1.0, "__proto__": 2.0, "constructor": 3.0}])
    save_samples(run, 1, [SampledGroup(text, text, text, [SampledResponse([text], 0, 0, False, [1.0])])])
    (run / "warnings.jsonl").write_text(json.dumps({"step": 1, "message": text}) + "\n")
    (run / "config.yaml").write_text(HOSTILE)
    (run / "outcome.txt").write_text(HOSTILE)
    page = show(run, short_run(tmp_path / "other"))
    page.each("details", "(node.open = true, node.dispatchEvent(new Event('toggle')))")
    assert page.each(".token") == [shown]
    assert page.each(".prompt") == [shown, "Ground truth: " + shown]
    assert page.each(".warning") == [r"<img src=x>\u{dcff}: Step 1. " + shown]
    assert page.each("#config pre") == [HOSTILE]
    assert page.each("details figcaption")[:3] == [shown, "__proto__", "constructor"]
    assert "</script>" in page.hover(".token")
    assert page.evaluate("[window.hacked ?? null, document.scripts.length, document.images.length]") == [None, 2, 0]


def test_the_policy_blocks_what_the_page_does_not_hold(chromium, tmp_path):
    page = tmp_path / "report.html"
    write_report([short_run(tmp_path / "run")], page)
    page.write_text(page.read_text().replace("</body>", "<script>window.hacked = 1</script></body>"))
    chromium.open(page)
    assert chromium.each("h1") == ["run"] and chromium.evaluate("window.hacked") is None
    assert "Content Security Policy" in str(chromium.problems)


def test_runs_are_overlaid_and_compared(show, tmp_path):
    runs = [short_run(tmp_path / name / "seed0", steps) for name, steps in [("prime", 3), ("grpo", 5)]]
    for run in runs:
        (run / "config.yaml").write_text(f"algorithm: {{name: {run.parent.name}}}\nrun: {{seed: 0, dir: {run}}}")
    page = show(*runs, runs[0])
    assert page.each("header label b") == ["prime/seed0", "grpo/seed0"]
    assert page.each("#config td") == ["algorithm.name", "prime", "grpo"]
    assert page.each(".chart:first-child .curve", "node.points.length") == [3, 5, 3, 5]
    page.evaluate("document.querySelector('header input').click()")
    assert page.each(".chart:first-child .curve", "node.points.length") == [5, 5]


def test_replies_stand_between_the_turns_as_text(show, tmp_path):
    response = SampledResponse(
        ["call", "", "42"], 1.0, 1.0, False, [1.0, 0.5, -1.0], replies=[SampledReply(1, HOSTILE)]
    )
    save_samples(run := short_run(tmp_path / "run"), 1, [SampledGroup("?", "sums", "42", [response])])
    page = show(run)
    first, reply, second = page.each(".response .tokens, .response .reply")
    assert (first, second) == ("call", "42") and reply.endswith(HOSTILE.strip())
    assert "2 turns" in page.each(".response .row")[0] and page.evaluate("window.hacked") is None


def test_a_run_with_no_step_yet(show, tmp_path):
    (tmp_path / "config.yaml").write_text("run: {seed: 0}")
    page = show(tmp_path)
    assert page.each(".status") == ["No step has been logged."]
    assert page.each("#config pre") == ["run: {seed: 0}"]


def test_a_crashed_run(show, tmp_path):
    values = {
        "actor/loss": [1e308, -1e308],
        "actor/grad_norm": [None, None],
        "actor/lr": [5e-324, 0],
        "rm/loss": [-2, -2],
    }
    run = write_run(tmp_path / "run", [{"step": i + 1} | {k: v[i] for k, v in values.items()} for i in range(2)])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "actor/lo')
    for step in (1, 2):
        save_samples(run, step, [small_group()])
    sample_files(run)[2].write_text('{"prompt": "tor')
    page = show(run)
    [text] = page.each("main", "node.innerText")
    assert "Still running, or killed" in text and "not finite at 2 steps" in text
    assert "step_000002.jsonl cannot be read" in text and "How many?" in text


def test_a_prm_training_run(show, tmp_path):
    records = [{"step": 0, "val/step_accuracy": 0.5}, {"step": 1, "prm/loss": 0.4, "val/step_accuracy": 0.8}]
    page = show(write_run(tmp_path / "run", records))
    assert page.each(".figure") == ["80.0%", "1"]
    assert page.each("figcaption :first-child") == ["Held-out step accuracy", "PRM loss"]


def test_a_long_run_says_what_was_thinned_and_draws_tokens_on_demand(show, long_report):
    page = show(long_report)
    assert "Long curves are thinned" in page.each("#curves")[0]
    assert "16 of the 1,000 saved steps" in page.each("#samples")[0]
    assert page.evaluate("document.querySelectorAll('.token').length") < 10_000
    page.choose("Step", 0)
    page.evaluate("document.querySelector('.response button').click()")
    assert page.each(".omitted")[0].endswith("tokens left out")
    last = ".response .step:last-child"
    assert page.each(last)[0].startswith("200") and page.each(last)[0].endswith(" w19999")
    assert page.hover(f"{last} .token:last-child").startswith("token 20,000")

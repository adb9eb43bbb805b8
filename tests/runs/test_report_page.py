"""What a reader does with the page: going back to it, scrolling, printing, and enlarging and saving its charts."""

import base64
import csv
import re
import zlib
from xml.etree import ElementTree

import pytest
from matplotlib.image import imread

from prime_megatron.cli import main
from prime_megatron.rewards.step_statistics import ScoredSolution, summarise_scores
from prime_megatron.runs.report.scores import write_score_report
from prime_megatron.runs.samples import (
    SampledGroup,
    SampledReply,
    SampledResponse,
    SampledStep,
    SampledTurnReward,
    save_samples,
)
from tests.runs.folders import HOSTILE, small_group, write_run, write_seed


@pytest.fixture
def sweep(tmp_path):
    """min-form wins, but its last seed stops at step 1, where sum-form is ahead. A prompt names its run."""
    curves = {"min-form": [[0, 0.1, 0.7], [0, 0.2, 0.9], [0, 0.3]], "sum-form": [[0, 0.5, 0.3], [0, 0.6, 0.2]]}
    for arm, seeds in curves.items():
        for seed, accuracies in enumerate(seeds):
            run = write_seed(tmp_path / f"sweep/{arm}-seed{seed}", seed, accuracies, 10 + seed, lr=arm)
            for step in range(1, len(accuracies)):
                groups = [SampledGroup(f"{run.name} {step} {at}", "s", "2", small_group().responses) for at in (1, 2)]
                save_samples(run, step, groups)
    return tmp_path / "sweep"


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_after_back_the_controls_and_the_content_are_both_as_they_were(show, sweep):
    page = show(sweep)

    def state():
        controls = page.each("select, input", "node.type === 'checkbox' ? node.checked : node.value")
        return controls, page.each("main", "node.innerText"), page.each("polyline", "node.getAttribute('points')")

    first = state()
    page.evaluate("document.querySelector('header input').click()")
    for name, index in [("Run", 2), ("Step", 0), ("Group", 1), ("Colour by", 1), ("Axis", 2), ("Seeds", 1)]:
        page.choose(name, index)
    page.each("input[type=range]", "(node.value = 0.5, node.dispatchEvent(new Event('change')))")
    page.evaluate("document.querySelector('nav a[href=\"#samples\"]').click()")
    page.settle()
    chosen = state()
    assert all(before != after for before, after in zip(first, chosen, strict=True))
    page.leave_and_come_back()
    assert state() == chosen and page.each(".prompt")[0] == "sum-form-seed0 1 2"


def test_a_seed_that_stopped_cuts_no_curve_and_is_named(show, sweep):
    page = show(sweep)
    assert page.press(".chart svg", "End").splitlines() == [
        "step 2",
        "min-form, 3 seeds: 80.0% (-47.1% to 207.1%), from 2 of the seeds",
        "sum-form, 2 seeds: 25.0% (-38.5% to 88.5%)",
    ]
    assert page.each(".early")[0].startswith("min-form-seed2 ends at step 1 of 2.")
    strokes = page.each(
        ".chart:first-child .curve", "[node.points.length, getComputedStyle(node).strokeDasharray != 'none']"
    )
    assert strokes[:3] == [[2, False], [2, True], [3, False]]
    assert page.each(".arms td")[:4] == ["min-form", "2 of 3", "2", "80.0%"]
    assert page.each(".difference")[0].startswith("min-form against sum-form, at step 2: +55.0 points")


@pytest.mark.parametrize("axis", ["steps", "responses", "tokens", "seconds"])
def test_the_page_saves_the_numbers_that_the_command_writes(show, sweep, tmp_path, axis):
    assert main(["report", str(sweep), "--x", axis, f"--out={tmp_path}/a.html", f"--out={tmp_path}/a.csv"]) == 0
    page = show(tmp_path / "a.html")
    page.press(".chart svg", "Enter")
    saved = read_csv(page.download("dialog button:nth-child(3)", tmp_path / "saved"))
    for ours, theirs in zip(saved, read_csv(tmp_path / "a.csv"), strict=True):
        name, _, *numbers, band = ours.values()
        assert (name, band) == (theirs["arm"], "95% interval")
        expected = [float(theirs[key]) for key in (axis, "seeds", "mean", "low", "high")]
        assert list(map(float, numbers)) == pytest.approx(expected)


def test_a_chart_is_enlarged_and_closed_with_the_keyboard(show, sweep):
    page = show(sweep)
    page.press(".chart button", "Enter")
    [small, *_, large] = page.each("svg", "node.getBoundingClientRect().width")
    assert large > 3 * small and page.evaluate("document.activeElement.matches('dialog svg')")
    assert page.press("dialog svg", "End").startswith("step 2")
    assert page.evaluate("document.getElementById('tooltip').parentNode.matches('dialog')")  # or it would lie beneath
    page.press("dialog svg", "Escape")
    page.settle()
    assert page.evaluate(
        "[document.querySelector('dialog').open, document.activeElement.matches('.chart button')]"
    ) == [False, True]
    assert page.tooltip() is None and page.hover(".chart svg").startswith("step 1")


def test_a_saved_chart_stands_on_its_own_and_keeps_text_as_text(show, sweep, tmp_path):
    write_seed(sweep / '=<b>&",\x1b語', 0, [0.5], lr="other")
    page = show(sweep)
    page.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": "dark"}])
    page.press(".chart svg", "Enter")
    svg, png, table = (page.download(f"dialog button:nth-child({at})", tmp_path / str(at)) for at in (1, 2, 3))
    page.call("Emulation.setEmulatedMedia", features=[])
    assert [path.name for path in (svg, png, table)] == ["val-acc.svg", "val-acc.png", "val-acc.csv"]
    texts = {node.text: node.get("fill") for node in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")}
    assert {
        "Steps",
        "Held-out accuracy",
        "min-form, 3 seeds",
        r'=<b>&",\u{1b}語',
        "Band: 95% interval.",
    } <= texts.keys()
    assert texts["Steps"] == "rgb(26, 34, 48)"
    pixels = (imread(png)[..., :3] * 255).round()
    assert (pixels[0, 0] == 255).all() and (pixels == [0xE8, 0x79, 0x1A]).all(-1).sum() > 1000
    assert read_csv(table)[0]["name"] == "'" + r'=<b>&",\u{1b}語'


def test_printing_keeps_the_colours(show, sweep):
    """By default a browser prints no backgrounds, which are all that tokens and legends have."""
    pdf = base64.b64decode(show(sweep).call("Page.printToPDF", printBackground=False)["data"])
    streams = re.findall(rb"/FlateDecode\s*/Length \d+>> stream\n(.*?)\nendstream", pdf, re.DOTALL)
    fills = re.findall(rb"([.\d]+) ([.\d]+) ([.\d]+) rg", b"".join(map(zlib.decompress, streams)))
    assert {(40, 125, 245), (245, 115, 20)} <= {tuple(round(255 * float(part)) for part in fill) for fill in fills}


def test_a_prm_is_measured_against_the_majority_label(show, tmp_path):
    def prm_run(name, accuracy):
        values = [(0, 0.45, 0.0), (9, accuracy, 0.2)]
        shared = {"val/majority_accuracy": 0.7}
        records = [{"step": step, "val/step_accuracy": share, "val/f1": f1} | shared for step, share, f1 in values]
        return write_run(tmp_path / name, records)

    page = show(weak := prm_run("weak", 0.661))
    assert page.each(".figure")[:2] == ["66.1%", "20.0%"] and page.each("header .good") == []
    assert page.each(".majority:has(.bad)") == ["-3.9 points against the majority label's 70.0%"]
    page = show(weak, prm_run("strong", 0.9), prm_run("even", 0.7))
    assert (page.each("header .bad"), page.each("header .good")) == (["-3.9 points"], ["+20.0 points"])


def test_a_picker_counts_the_saved_groups_and_the_steps_own_accuracy_stands_apart(show, tmp_path):
    run = write_run(tmp_path / "run", [{"step": 55, "reward/acc": 0.25}])
    right, wrong = (SampledResponse(["a"], acc, acc, False, [0.0]) for acc in (1, 0))
    save_samples(
        run, 55, [SampledGroup("?", "s", "1", [right] * 4), SampledGroup("?", "s", "1", [right] * 90 + [wrong])]
    )
    page = show(run)
    assert page.each('[name="Step"] option') == ["55 (2 saved groups: 94 of 95 right)"]
    assert page.each('[name="Group"] option') == ["1 (4 of 4 right)", "2 (90 of 91 right)"]
    assert page.each(".whole-step") == ["Over all responses of step 55, the accuracy was 25.0%."]


def test_no_differing_value_is_blank_or_looks_like_another(show, tmp_path):
    values = ["\n\n", "\n", " ", "", "\u00a0", None, "null", "a b", "a  b", "a b ", [" "], ["  "]]
    runs = [write_seed(tmp_path / str(index), 0, [0.5], text=value) for index, value in enumerate(values)]
    cells = show(*runs, write_seed(tmp_path / "unset", 0, [0.5])).each("#config td", "node.innerText.trim()")[1:]
    assert cells[:4] == [r'"\n\n"', r'"\n"', '" "', '""'] and cells[-1] == "not set"
    assert all(cells) and len(set(cells)) == len(runs) + 1


@pytest.mark.parametrize("selector", [".chart svg", ".token"])
def test_a_tooltip_goes_when_its_subject_moves_or_is_drawn_anew(show, sweep, selector):
    page = show(sweep)
    for disturb in (lambda: page.evaluate("scrollBy(0, -30)"), lambda: page.choose("Step", 0)):
        page.press(selector.replace(".token", ".response"), "Home")
        page.settle()
        assert page.tooltip()
        disturb()
        page.settle()
        assert page.tooltip() is None and page.each(".cursor, .picked") == []


def test_in_a_narrow_window_links_lead_below_the_bar_and_nothing_overflows(show, sweep):
    (sweep / "min-form-seed0/warnings.jsonl").write_text('{"step": 1, "message": "Entropy fell."}\n')
    page = show(sweep)
    with page.window(420, 500):
        assert page.each("nav", "node.offsetHeight")[0] > 60
        for link in page.each("nav a", "node.hash"):
            page.evaluate(f"document.querySelector('nav a[href=\"{link}\"]').click()")
            bar, heading = page.each(f"nav, {link} h2", "node.getBoundingClientRect().toJSON()")
            assert bar["bottom"] <= heading["top"] < 400
        assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_each_score_on_a_card_says_whose_it_is(show, tmp_path):
    response = SampledResponse(["a"], 1, 1, False, [1.0], [0.5], [SampledStep(0, 0.5, 1.0)])
    save_samples(run := write_run(tmp_path / "run", []), 1, [SampledGroup("?", "s", "1", [response])])
    [text] = show(run).each(".response", "node.innerText")
    assert re.findall(r"(\w*) ?score", text) == ["outcome", "PRM"]


def test_a_turns_reward_follows_its_turn(show, tmp_path):
    replies = [SampledReply(0, "wall"), SampledReply(1, "door")]
    rewards = [SampledTurnReward(0, -0.1), SampledTurnReward(2, 1)]
    response = SampledResponse(["up", "left", "out"], 1, 1, False, [1.0] * 3, replies=replies, turn_rewards=rewards)
    save_samples(run := write_run(tmp_path / "run", []), 1, [SampledGroup("?", "maze", "1", [response])])
    rows = show(run).each(".response :is(.tokens, .turn-reward, .reply)", "node.innerText.split('\\n').at(-1)")
    assert rows == ["up", "Reward for turn 1: -0.1", "wall", "left", "door", "out", "Reward for turn 3: +1"]


@pytest.mark.parametrize(
    ("environment", "verdict", "label"),
    [("maze.py:Maze", "✗ wrong", "1 (0 of 1 right)"), ("null", "no ground truth", "1")],
)
def test_an_environments_grade_needs_no_ground_truth(show, tmp_path, environment, verdict, label):
    run = write_run(tmp_path / "run", [])
    (run / "config.yaml").write_text(f"rollout:\n  environment: {environment}")
    save_samples(run, 1, [SampledGroup("?", "maze", "", [SampledResponse(["up"], 0, 0, False, [0.0])])])
    page = show(run)
    assert (page.each(".response b"), page.each('[name="Group"] option')) == ([verdict], [label])


def test_the_page_of_scores_has_the_curve_over_n(show, tmp_path):
    solutions = [
        ScoredSolution(HOSTILE, problem, [score], [score], None, acc, str(acc))
        for problem in range(20)
        for score, acc in [(0.9, problem % 2), (0.1, 0), (0.2, 0), (0.3, 0)]
    ]
    write_score_report(tmp_path / "scores.html", "A PRM.", summarise_scores(solutions, 0), [], 0)
    page = show(tmp_path / "scores.html")
    assert page.each("figcaption") == [f"{HOSTILE} (20 problems)"] and "50.0% (29.9-70.1)" in page.each("td")
    page.press(".chart svg", "Enter")
    assert "N = 4\nmean accuracy: 12.5%" in (text := page.press("dialog svg", "End"))
    assert "best by minimum: 50.0% (29.9% to 70.1%)" in text and page.evaluate("window.hacked") is None

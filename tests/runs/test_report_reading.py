"""The report of a run that went wrong, of many runs, and without a mouse."""

import json

from prime_megatron.runs.report.scores import write_score_report
from prime_megatron.runs.samples import SampledGroup, SampledResponse, SampledStep, save_samples
from tests.runs.folders import HOSTILE, make_config, open_log, small_group, write_run


def seeded_run(folder, seed, lr=1, accuracy=0.5, drawn=10):
    records = [{"step": 0, "val/acc": 0.0}]
    records += [{"step": step, "val/acc": accuracy, "rollout/total_responses": drawn * step} for step in (1, 2)]
    write_run(folder, records)
    (folder / "config.yaml").write_text(f"run: {{seed: {seed}, dir: {folder}}}\nactor: {{lr: '{lr}'}}")
    for step in (1, 2):
        save_samples(folder, step, [small_group(), small_group()])
    return folder


def picked(page, name):
    return page.each(f'select[name="{name}"]', "node.selectedOptions[0].textContent")[0]


def test_a_hacked_run_shows_its_peak_and_opens_where_the_hack_began(show, tmp_path):
    log = open_log(make_config(run := tmp_path / "run"), None, 60)
    for step in range(1, 61):
        done = min(1, max(0, step - 12) / 6)
        log.record(step, {"val/acc": min(step, 10) * 0.026 * (1 - done), "prm/steps_per_response": 11 + 9 * done})
        log.save_samples(step, [small_group()] * (step % 5 == 0))
    page = show(run)
    assert page.each(".peak") == ["peak 26.0% at step 10"]
    assert picked(page, "Step").startswith("15 ")
    page.choose("Step", 11)
    page.evaluate("document.querySelector('.warning-row a').click()")
    assert picked(page, "Step").startswith("15 ")


def test_values_can_be_read_by_tap_and_by_keyboard(show, tmp_path):
    page = show(seeded_run(tmp_path / "run", 0))
    assert page.tap(".token:nth-child(2)").startswith('token 2 " apples"')
    assert page.tap(".chart svg") == "step 1\n50.0%"
    assert page.press(".response", "Home", "ArrowRight").startswith('token 2 " apples"')
    assert page.press(".chart svg", "End", "ArrowLeft", "ArrowLeft") == "step 0\n0.0%"
    assert page.press(".chart svg", "Escape") is None


def test_the_config_link_lands_on_its_first_click(show, tmp_path):
    run = seeded_run(tmp_path / "run", 0)
    response = SampledResponse(["a line\n"] * 100, 0, 0, False, [1.0] * 100)
    save_samples(run, 2, [SampledGroup("?", "s", "1", [response] * 8)])
    page = show(run)
    page.evaluate("document.querySelector('nav a[href=\"#config\"]').click()")
    page.evaluate("new Promise(done => setTimeout(done, 200))")
    assert page.each("#config", "node.getBoundingClientRect().top < innerHeight") == [True]


def test_seeds_are_a_mean_with_a_band_on_either_axis(show, tmp_path):
    runs = [seeded_run(tmp_path / f"min-seed{seed}", seed, 1, 0.2 * seed, 10 * seed) for seed in (1, 2, 3)]
    page = show(*runs, seeded_run(tmp_path / "other", 1, lr=2))
    assert page.each(".legend-runs > span") == ["min, 3 seeds", "other"]
    assert "min, 3 seeds: 40.0% (-9.7% to 89.7%)" in page.press(".chart svg", "End")
    page.choose("Axis", 1)
    assert page.press(".chart svg", "End").startswith("40 responses")
    page.choose("Seeds", 1)
    assert len(page.each(".legend-runs > span")) == 4


def test_a_run_of_the_first_version_has_the_responses_axis_too(show, tmp_path):
    records = [
        {"step": step, "reward/acc": 0.5, "rollout/tokens": 90, "rollout/response_length": 7.5} for step in (1, 2)
    ]
    page = show(write_run(tmp_path / "run", records))
    page.choose("Axis", 1)
    assert page.press(".chart svg", "End").startswith("24 responses")


def test_with_nine_runs_one_click_singles_one_out_and_the_keys_and_the_sample_stay(show, tmp_path):
    page = show(*(seeded_run(tmp_path / f"run{index}", 0, lr=f"{index}" * 60) for index in range(9)))
    page.each("#config .scroll", "node.scrollLeft = 2000")
    [(scrolled, left)] = page.each(
        "#config .scroll", "[node.scrollLeft, node.querySelector('td').getBoundingClientRect().left]"
    )
    assert scrolled > 500 and left > 0
    for name, index in [("Run", 4), ("Step", 0), ("Group", 1)]:
        page.choose(name, index)
    page.evaluate("document.querySelector('header input').click()")
    assert [picked(page, name) for name in ("Run", "Step", "Group")] == [
        "run4",
        "1 (2 saved groups: 2 of 4 right)",
        "2 (1 of 2 right)",
    ]
    page.evaluate("document.querySelectorAll('header td button')[6].click()")
    assert page.each(".legend-runs > span") == ["run6"]


def test_ties_go_by_process_reward_and_blank_lines_take_no_rows(show, tmp_path):
    run = seeded_run(tmp_path / "run", 0)
    steps = [SampledStep(1, 0.5, 1.0), SampledStep(2, 0.5, 1.0)]
    responses = [
        SampledResponse([name, "\n\n", "x"], 1, 1, False, [0.0] * 3, [0, reward, 0], steps)
        for name, reward in [("low", -1), ("high", 1)]
    ]
    responses.append(SampledResponse(["a", "\n\n", "\n", "b"], 0, 0, False, [0.0] * 4))
    save_samples(run, 2, [SampledGroup("?", "s", "1", responses)])
    page = show(run)
    assert page.each(".response", "node.querySelector('.token').textContent") == ["high", "low", "a"]
    lines = page.each(".tokens", "Math.round(node.offsetHeight / parseFloat(getComputedStyle(node).lineHeight))")
    assert lines == [1, 1, 1, 1, 2]


def test_a_prms_baseline_is_a_line_and_changed_settings_are_marked(show, tmp_path):
    records = [{"step": step, "val/step_accuracy": 0.3 * step, "val/majority_accuracy": 0.7} for step in (1, 2, 3)]
    run = write_run(tmp_path / "run", records)
    (run / "config.yaml").write_text("run: {seed: 0}")
    (run / "changes.jsonl").write_text(json.dumps({"step": 2, "message": "actor.lr: 1 -> 2"}) + "\n")
    page = show(run)
    assert len(page.each(".chart")) == len(page.each(".baseline")) == len(page.each(".change")) == 1
    assert "majority label 70.0%" in page.each(".chart text")
    assert page.each(".changed") == ["Changed after step 2: actor.lr: 1 -> 2"]


def test_the_page_of_scores_keeps_text_as_text(show, tmp_path):
    row = {"data_source": HOSTILE, "question": HOSTILE, "steps": [HOSTILE, "b"], "step_scores": [0.9, None]}
    row |= {"label": 0, "prediction": -1}
    write_score_report(tmp_path / "scores.html", HOSTILE, {HOSTILE: {"solutions": 1, "f1": 0.0}}, [row], 0)
    page = show(tmp_path / "scores.html")
    assert page.each(".tokens") == [HOSTILE, "b"] and page.each(".step b") == ["+0.9", "n/a"]
    assert page.evaluate("[window.hacked ?? null, document.scripts.length, document.images.length]") == [None, 2, 0]


def test_the_page_says_that_the_model_collapsed_and_joins_no_two_validation_sets(show, tmp_path):
    accuracies = [0.1, 0.2, 0.9, 0.9, 0.0]
    records = [{"step": step, "val/acc": value, "val/responses": 500} for step, value in enumerate(accuracies)]
    run = write_run(tmp_path / "run", records)
    (run / "outcome.txt").write_text("Finished. The model is in run/model.")
    (run / "changes.jsonl").write_text('{"step": 1, "message": "data.val_files", "new_measure_from": 2}\n')
    page = show(run)
    assert page.each(".figure")[0] == "90.0% → 0.0%" and len(page.each(".chart .curve")) == 2
    assert "model is the collapsed one: the collapse began at step 4" in page.each(".warning.verdict")[0]

    other = seeded_run(tmp_path / "other", 0)
    (other / "config.yaml").write_text("data: {val_files: [other.jsonl]}")
    assert "different validation sets" in show(run, other).each(".warning.verdict")[0]


def test_a_score_without_an_accuracy_gets_no_percentage_and_no_verdict(show, tmp_path):
    run = write_run(tmp_path / "run", [{"step": step, "val/score": 2.5 + step, "reward/score": 3.0} for step in (0, 1)])
    save_samples(run, 1, [SampledGroup("?", "s", "1", [SampledResponse(["a"], None, 4.0, False, [1.0])])])
    page = show(run)
    assert page.each(".figure")[:2] == ["2.5 → 3.5", "3"]
    assert page.each(".response b") == [] and picked(page, "Step") == "1"


def test_each_sources_credit_colours_the_tokens_and_shows_in_their_values(show, tmp_path):
    response = SampledResponse(["a", "b"], 1, 1, False, [1.0, 1.0], credit={"hint": [0.0, -2.0], "critic": [0.5, 0.5]})
    save_samples(run := seeded_run(tmp_path / "run", 0), 2, [SampledGroup("?", "s", "1", [response])])
    page = show(run)
    assert page.each('select[name="Colour by"] option') == ["advantage", "credit hint", "credit critic"]
    page.choose("Colour by", 1)
    first, second = page.each(".token", "node.style.background")
    assert first == "transparent" and "245, 115, 20" in second
    assert "credit hint \u22122" in page.tap(".token:nth-child(2)").replace("-", "\u2212")

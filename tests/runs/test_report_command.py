"""`report` from the command line: the table of arms, the CSV and the figures."""

import csv
import json
import re
from xml.etree import ElementTree

import pytest

from prime_megatron.cli import main
from prime_megatron.rewards.step_statistics import ScoredSolution, summarise_scores
from prime_megatron.runs.report import folders
from tests.runs.folders import write_run, write_seed


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(capsys):
    """Runs the command, and returns its lines with single spaces."""

    def run(*arguments, status=0):
        assert main(["report", *map(str, arguments)]) == status
        output = capsys.readouterr()
        return [" ".join(line.split()) for line in (output.err if status else output.out).splitlines()]

    return run


@pytest.fixture
def sweep(tmp_path):
    """At step 2 the arms have 80%, 30% and 35%, each with a standard deviation of 10 points."""
    for arm, mean, responses in [("high", 0.8, 20), ("low", 0.3, 10), ("near", 0.35, 10)]:
        for seed in range(3):
            end = mean + (seed - 1) / 10
            write_seed(tmp_path / f"sweep/{arm}-seed{seed}", seed, [0.0, end / 2, end], responses, lr=arm)
    return tmp_path / "sweep"


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def svg_texts(path):
    return [node.text for node in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_a_parent_folder_gives_the_table_of_arms_and_tells_differences_from_noise(sweep, report):
    (sweep / "config.yaml").write_text("the sweep's own: file")
    write_run(sweep / ".hidden", [{"step": 0, "val/acc": 1.0}])
    assert report(sweep)[1:8] == [
        "arm seeds steps val/acc 95% interval",
        "high 3 2 80.0% 55.2% to 104.8%",
        "low 3 2 30.0% 5.2% to 54.8%",
        "near 3 2 35.0% 10.2% to 59.8%",
        "high against near, at step 2: +45.0 points (+22.3 to +67.7), beyond the noise.",
        "high against low, at step 2: +50.0 points (+27.3 to +72.7), beyond the noise.",
        "near against low, at step 2: +5.0 points (-17.7 to +27.7), within the noise.",
    ]
    assert (sweep / "report.html").exists()
    lines = report(sweep / "high-seed0", sweep / "low-seed0", sweep / "low-seed1", "-o", "a.csv")
    assert "high-seed0 1 2 70.0% -" in lines
    assert "high-seed0 against low, at step 2: +45.0 points, which cannot be told from noise with one seed." in lines


@pytest.mark.parametrize(("axis", "place"), [("responses", 20), ("tokens", 100), ("seconds", 40)])
def test_arms_are_compared_at_equal_cost(sweep, report, axis, place):
    lines = report(sweep, "--x", axis, "--baseline", "low", "--label", "high", "costly", "-o", "a.csv")
    assert [line for line in lines if "against" in line] == [
        f"costly against low, at {place} {axis}: +10.0 points (-10.8 to +30.8), within the noise.",
        f"near against low, at {place} {axis}: +5.0 points (-17.7 to +27.7), within the noise.",
    ]


def test_a_comparison_between_two_evaluations_says_so(sweep, report):
    for seed in range(3):
        write_seed(sweep / f"short-seed{seed}", seed, [0.0, 0.1 + seed / 20], 5, lr="short")
    lines = report(sweep, "--x", "responses", "--baseline", "short", "-o", "a.csv")
    assert any(line.startswith("low against short, at 5 responses (interpolated): -7.5 points") for line in lines)


def test_the_csv_has_each_step_on_every_axis(sweep, report):
    report(sweep, "--metric", "val/acc", "--metric", "actor/entropy", "-o", "out/a.csv")
    rows = read_csv("out/a.csv")
    assert [row["metric"] for row in rows] == ["val/acc"] * 9 + ["actor/entropy"] * 6
    assert list(rows[2].values())[:8] == ["high", "val/acc", "2", "40", "200", "80", "3", "0.8"]
    assert [float(rows[2][side]) for side in ("low", "high")] == pytest.approx([0.551586, 1.048414], abs=1e-6)


def test_a_seed_that_stops_or_diverges_drops_out_with_a_note(sweep, report):
    write_seed(sweep / "high-seed3", 3, [0.0, 0.1], 20, lr="high")
    write_seed(sweep / "low-seed3", 3, [0.0, None, 1e308], lr="low")
    lines = report(sweep, "-o", "a.csv", "-o", "a.svg")
    assert "high 3 of 4 2 80.0% 55.2% to 104.8%" in lines
    assert any(line.startswith("Note: high-seed3 has no val/acc after step 1, where it was 10.0%.") for line in lines)
    assert "Note: low-seed3 has a val/acc that is not finite at 2 steps." in lines
    assert [(row["seeds"], row["mean"]) for row in read_csv("a.csv")[:3]] == [("4", "0"), ("4", "0.325"), ("3", "0.8")]
    assert "high (4 seeds; dashed: as few as 3)" in svg_texts("a.svg")


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("a/seed{}", "a"),
        ("seed{}/a", "a"),
        ("lr1e-1_s{}", "lr1e-1"),
        ("n16-{}", "n16"),
        ("a-seed{}-b", "a-b"),
        ("{}", "sweep"),
    ],
)
def test_an_arm_is_named_without_its_seed(tmp_path, report, pattern, name):
    for seed in (1, 2, 10):
        write_seed(tmp_path / "sweep" / pattern.format(seed), seed, [0.5])
    write_seed(tmp_path / "sweep/zz", 1, [0.5], lr=2)
    assert report("sweep", "-o", "a.csv")[2].startswith(f"{name} 3 ")


def test_what_is_no_further_seed_is_kept_out_of_an_arm(tmp_path, report):
    for name, seed, settings in [
        ("new-0", 0, {}),
        ("new-1", 1, {}),
        ("old-0", 0, {}),
        ("old-2", 2, {}),
        ("old-3", 3, {"lr": 1}),
    ]:
        write_seed(tmp_path / "sweep" / name, seed, [0.5], **settings)
    lines = report("sweep", "sweep/new-0", "-o", "a.csv")
    assert [(row["arm"], row["seeds"]) for row in read_csv("a.csv")] == [("new", "2"), ("old", "2"), ("old-3", "1")]
    assert "Note: old-0 and old-3 are in different arms, since their configs differ in actor.lr." in lines


def test_figures_of_different_validation_sets_are_neither_joined_nor_compared(tmp_path, report):
    changed, other = (write_seed(tmp_path / name, 0, [0.1, 0.2, 0.9]) for name in ("changed", "other"))
    (changed / "changes.jsonl").write_text('{"step": 1, "message": "data.val_files", "new_measure_from": 2}\n')
    (other / "config.yaml").write_text("data: {val_files: [other.jsonl]}")
    lines = report(changed, other, "-o", "a.csv")
    assert "changed against other: not comparable, since their validation sets differ." in lines
    assert [row["steps"] for row in read_csv("a.csv") if row["arm"] == "changed"] == ["2"]


def test_a_run_without_the_metric_or_the_axis_is_left_out_by_name(sweep, report):
    write_run(sweep / "prm", [{"step": 1, "val/f1": 0.5}])
    write_run(sweep / "sft", [{"step": 1, "val/acc": 0.5}])
    assert "Note: Left out, for having no val/acc against tokens: prm, sft." in report(sweep, "--x", "tokens")


def test_mistakes_are_refused_before_anything_is_written(sweep, report, tmp_path, monkeypatch):
    write_run(tmp_path / "sft", [{"step": 1, "sft/loss": 0.5}])
    write_run(tmp_path / "new", [])
    for arguments, message in [
        ([sweep, "-o", "a.jpg"], r"must end in \.html, \.csv, \.svg, \.pdf or \.png"),
        ([sweep, "-o", sweep], "is a folder"),
        ([sweep, "--metric", "val/accuracy"], "nearest names are: val/acc"),
        ([sweep, "--baseline", "hi"], "The arms are: high, low, near"),
        ([sweep, "--label", "hi", "x"], "names no arm"),
        ([sweep, "--label", "high", "low"], "two arms the name 'low'"),
        (["sft", "--x", "tokens"], "choose another --x"),
        ([sweep, "sft", "--baseline", "sft"], "sft has no val/acc"),
        (["new"], "logged no accuracy"),
    ]:
        assert re.search(message, " ".join(report(*arguments, "-o", "a.csv", status=2)))
    monkeypatch.setattr(folders, "MAX_RUNS", 8)
    assert "from 1 to 8 runs, not 9" in report(sweep, "-o", "a.csv", status=2)[0]
    assert not (tmp_path / "a.csv").exists()


def test_the_figure_has_its_axes_and_legend_in_each_format(sweep, report, tmp_path):
    report(sweep, "--x", "steps", "--x", "tokens", *(f"--out=a.{each}" for each in ("svg", "pdf", "png")))
    wanted = {"Steps", "Tokens generated", "Held-out accuracy (%)", "Mean and 95% interval over seeds", "low (3 seeds)"}
    assert wanted <= set(svg_texts("a.svg"))
    assert (tmp_path / "a.svg").read_text().count("fill-opacity: 0.15") == 6
    pdf = (tmp_path / "a.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error")
def test_names_stay_text(tmp_path, report):
    in_figure_and_csv = {
        "$\\bad{$": ("$\\bad{$", "$\\bad{$"),
        "_under": ("_under", "_under"),
        "=1+1": ("=1+1", "'=1+1"),
        "a;@b": ("a;@b", "a;'@b"),
        "1e-3": ("1e-3", "'1e-3"),
        '[red]<b>,"x"': ('[red]<b>,"x"', '[red]<b>,"x"'),
        "Жλ語\U00013000": ("Жλ語\U00013000", "Жλ語\U00013000"),
        "\t\x1b[2J\r\n\u202e\udcff": (r"\t\x1b[2J\r\n\u202e\udcff",) * 2,
    }
    for index, name in enumerate(in_figure_and_csv):
        write_seed(tmp_path / "sweep" / name, 0, [0.1, 0.2], lr=index)
    lines = report("sweep", "-o", "a.svg", "-o", "a.csv", "-o", "a.pdf")
    assert {row["arm"] for row in read_csv("a.csv")} == {cell for _, cell in in_figure_and_csv.values()}
    for text, _ in in_figure_and_csv.values():
        assert f"{text} (1 seed)" in svg_texts("a.svg") and f"{text} 1 1 20.0% -" in lines
    assert "".join(lines).isprintable()


def write_scores(folder):
    solutions = [
        ScoredSolution("sums", problem, [score], [score], None, acc, str(acc))
        for problem in range(20)
        for score, acc in [(0.9, problem % 2), (0.1, 0), (0.2, 0), (0.3, 0)]
    ]
    folder.mkdir(parents=True)
    (folder / "solutions.jsonl").touch()
    (folder / "summary.json").write_text(json.dumps(summary := summarise_scores(solutions, 0)))
    return summary


def test_best_of_n_is_a_table_a_figure_and_a_csv(tmp_path, report):
    write_scores(tmp_path / "run/score")
    lines = report("run", "-o", "a.csv", "-o", "a.svg")
    assert "best by minimum 50.0% (29.9-70.1)" in lines[0] and "N 1 2 4" in lines
    assert (
        "sums: best by minimum against majority vote, at N = 4: +50.0 points (+26.0 to +74.0), beyond the noise."
        in lines
    )
    assert [row["mean"] for row in read_csv("a.csv") if row["rule"] == "best_by_minimum"] == ["0.125", "0.25", "0.5"]
    assert {"Solutions per problem, N", "majority vote", "sums (20 problems)"} <= set(svg_texts("a.svg"))
    write_scores(tmp_path / "run/eval/1/score")
    report("run", "-o", "a.csv")
    assert {row["source"] for row in read_csv("a.csv")} == {"eval/1: sums", "score: sums"}
    assert "are for training runs" in report("run/score", "--x", "tokens", status=2)[0]
    assert "cannot share" in report("run", write_seed(tmp_path / "other", 0, [0.5]), status=2)[0]


def test_scores_that_were_stored_without_a_curve_open_and_damaged_ones_are_refused(tmp_path, report):
    figures = write_scores(tmp_path / "score")["sums"]
    del figures["curve"], figures["gain_over_majority"]
    (tmp_path / "score/summary.json").write_text(json.dumps({"sums": figures}))
    lines = report("score", "-o", "a.csv", "-o", "a.svg", "-o", "a.html")
    assert "best by minimum 50.0%, " in lines[0] and "Run `score` again" in lines[1]
    assert {(row["n"], row["low"]) for row in read_csv("a.csv")} == {("4", "")}
    for damaged in ["{", "[]", '{"sums": {"curve": [{"n": 1, "pass_at_n": 3}]}}', '{"sums": {"f1": "high"}}']:
        (tmp_path / "score/summary.json").write_text(damaged)
        assert "is damaged" in report("score", status=2)[0]

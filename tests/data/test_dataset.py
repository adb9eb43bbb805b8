import pytest

from prime_megatron.data.dataset import Dataset
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig


def rows(*pairs):
    return [{"question": question, "answer": answer} for question, answer in pairs]


MESSY = rows(("a", "1"), ("b", None), ("a ", "1"), ("c", "2,5"), ("c", "3"), ("b", "4"))


def test_notes_count_what_a_user_should_know(load):
    notes = "\n".join(load(MESSY).notes())
    for expected in (
        "set.jsonl: 6 rows, layout question and answer (question -> answer)",
        "6 rows; 3 distinct prompts. Sources: set 6.",
        "Duplicate rows: 3.",
        "different answers: 1.",
        "no answer: 1.",
        "set.jsonl, line 2.",
        "set.jsonl, line 4. If that is a decimal comma",
    ):
        assert expected in notes


def test_a_clean_set_has_nothing_to_warn_of(load):
    assert len(load(rows(("a", 1))).notes()) == 2


def test_rows_can_be_left_out(load, pairs):
    assert pairs(load(MESSY, drop_duplicates=True)) == [("a", "1"), ("b", None), ("c", "2,5")]
    dataset = load([*rows(("", "0")), *MESSY], drop_duplicates=True, drop_unanswered=True, drop_bad_rows=True)
    assert pairs(dataset) == [("a", "1"), ("c", "2,5"), ("b", "4")]
    assert dataset.rows_by_source == {"set": 3}
    assert dataset.notes()[2] == "Rows left out: 1 bad, 1 unanswered, 2 duplicate."
    assert dataset.notes()[3].endswith("set.jsonl, line 1: the question is empty.")
    with pytest.raises(UserError, match=r"No rows are left.* 1 unanswered"):
        load(rows(("a", None)), drop_unanswered=True)


def test_requiring_answers_names_the_first_row_without_one(write):
    files = [write(rows(("a", 1)), "a.jsonl"), write(rows(("b", "1"), ("c", None), ("d", "")), "b.parquet")]
    Dataset.load(files[:1], DataConfig()).require_answers("PRIME needs it")
    with pytest.raises(UserError, match=r"b\.parquet, row 2 has no answer \(2 of 4 rows have none\): PRIME needs it"):
        Dataset.load(files, DataConfig()).require_answers("PRIME needs it")


def test_the_fingerprint_follows_content_and_order_but_not_paths(write):
    def fingerprint(*files):
        return Dataset.load([write(rows(*pairs), name) for name, pairs in files], DataConfig()).fingerprint

    a, b = ("a", "1"), ("b", "2")
    assert fingerprint(("x.jsonl", [a, b])) == fingerprint(("y.parquet", [a]), ("z.jsonl", [b]))
    assert (
        len({fingerprint(("x.jsonl", pairs)) for pairs in ([a, b], [b, a], [a], [a, ("b", "3")], [a, ("c", "2")])}) == 5
    )


def test_math_and_code_mix_with_a_source_each(write):
    code = [{"question": "c", "input_output": '{"inputs": ["1"], "outputs": ["1"]}'}]
    named = [{"question": "d", "answer": 1, "data_source": "mine"}, {"question": "e", "answer": 1}]
    dataset = Dataset.load([write(code, "apps.jsonl"), write(named, "sums.jsonl")], DataConfig())
    assert [dataset.problem(row)[0].data_source for row in range(3)] == ["apps", "mine", "sums"]
    assert (dataset.rows_by_source, dataset.code_rows) == ({"apps": 1, "mine": 1, "sums": 1}, 1)

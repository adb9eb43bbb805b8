import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prime_megatron.data import text_files
from prime_megatron.errors import UserError

PAIRS = [("Ana has 3, and buys 4; how many?", "7"), ('Say "x" is 5 €.\nHalve it.', "2.5"), ("1 - 4?", "-3")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(delimiter=",", header=("question", "answer"), rows=PAIRS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


CLEAN = {"a.jsonl": JSONL, "a.json": ARRAY, "a.csv": table(), "a.tsv": table("\t")}
SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
    "no last line break": lambda text: text.rstrip().encode(),
    "letter case": lambda text: text.replace("question", "Question").replace("answer", "ANSWER").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("saved", SAVED)
def test_files_as_people_save_them_give_the_same_prompts(load, pairs, name, saved):
    dataset = load(SAVED[saved](CLEAN[name]), name)
    assert pairs(dataset) == PAIRS
    assert dataset.fingerprint == load(ROWS, "other/b.parquet").fingerprint


@pytest.mark.parametrize(
    "text",
    [
        table(";"),
        table("|"),
        "sep=;\n" + table(";"),
        "My problems, week 3\n\n" + table(";"),
        "Question\n,\n" + table(),
        table(header=(" Problem ", "Final Answer")),
        table(header=("", "question", "answer", ""), rows=[(n, *pair, "") for n, pair in enumerate(PAIRS)]),
        table(rows=PAIRS[:1]) + ",\n\ufeff" + table(rows=PAIRS[1:]),
        f"```csv\n{table()}```\n",
    ],
)
def test_a_tables_header_and_delimiter_are_found(load, pairs, text):
    assert pairs(load(text, "a.csv")) == PAIRS


def test_a_lone_column_keeps_its_commas(load, pairs):
    assert pairs(load('question\nAdd 1, 2 and 3.\n"Add 4, 5."\n', "a.csv")) == [
        ("Add 1, 2 and 3.", None),
        ("Add 4, 5.", None),
    ]


@pytest.mark.parametrize(
    ("text", "name"),
    [(JSONL, "a.json"), (ARRAY, "a.jsonl"), (JSONL, "a"), (table(), "a.txt"), (ARRAY.strip("[]"), "a.json")],
)
def test_the_content_decides_the_format(load, pairs, text, name):
    assert pairs(load(text, name)) == PAIRS


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (JSONL + '\n{"question": "a", \n', "a.jsonl", "line 5: not valid JSON"),
        (JSONL + "[1]\n", "a.jsonl", "line 4: a row must be a JSON object"),
        (JSONL + '{"question": "\\ud83d"}\n', "a.jsonl", "line 4: .* surrogate"),
        (JSONL + '{"question": ' + "[" * 100_000 + "\n", "a.jsonl", "line 4: .* nested too deeply"),
        (JSONL.encode("cp1252"), "a.jsonl", "is not UTF-8 text: it has the byte 0x80 after .* is 5 "),
        (ARRAY.replace('"-3"', "minus"), "a.json", "line 12: not valid JSON"),
        (ARRAY.replace("1 - 4?", " "), "a.json", "line 10: the question is empty"),
        (ARRAY[:-1], "a.json", "line 14: the file ends before"),
        ("Title\n" + table() + ",4\n", "a.csv", "line 7: the question is empty"),
        (table() + "Add 1, 2,3\n", "a.csv", "line 6: 3 cells under a header of 2"),
        (table() + '"Open,3\nnext,4\n', "a.csv", "line 6: a double quote is not closed"),
        (table() + "Total,6.5\n", "a.csv", "line 6: .* row of totals"),
        ("question,answer,Answer\na,1,2\n", "a.csv", "line 1: two columns are named 'answer'"),
        ("What is 1 + 1?,2\n", "a.csv", "has no header"),
        ("question,answer\n", "a.csv", "has no rows"),
        ("\n", "a.jsonl", "has no rows"),
        (b"PK\3\4\x14\0\0\0", "a.xlsx", "is a spreadsheet"),
        (gzip.compress(JSONL.encode())[:-20], "a.jsonl.gz", "cannot be read"),
        (b"PAR1 and no more", "a.parquet", "cannot be read"),
        ("version https://git-lfs.github.com/spec/v1\n", "a.parquet", "is a Git LFS pointer"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_what_is_wrong_is_named_with_file_and_line(load, content, name, message):
    with pytest.raises(UserError, match=f"{name},? {message}"):
        load(content, name)


def test_a_line_has_a_size_limit(load, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(UserError, match="line 1: the row is longer than the limit of 100"):
        load([{"question": "x" * 1000}])


TEXTS = st.sampled_from(["", "a", '"]},\n\\', "é😀"])
VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS, st.lists)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.dictionaries(TEXTS, VALUES, max_size=3), max_size=4), st.sampled_from([None, 1]))
def test_an_array_gives_its_elements(rows, indent):
    file = io.BytesIO(json.dumps(rows, indent=indent).encode())
    assert [json.loads(row) for _, row in text_files.read_text(file, "a", ".json", ())] == rows


@pytest.mark.parametrize("answer", ["2,5", "-0,125", "1.250,75", "3,14159"])
def test_a_decimal_comma_between_semicolons_is_refused(answer, load, pairs):
    with pytest.raises(UserError, match=f"line 3: the answer {answer} may have a decimal comma"):
        load(f"question;answer\n1,5?;(2, 5)\nHalf?;{answer}\n", "set.csv")
    assert pairs(load(f'question,answer\nRoots?,"{answer}"\n', "set.csv")) == [("Roots?", answer)]

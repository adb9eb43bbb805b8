import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prime_megatron.data.checking import facts_by_column, facts_by_row
from prime_megatron.data.layouts import layout_finder
from prime_megatron.data.rows import Block
from prime_megatron.errors import UserError
from prime_megatron.settings.data import Columns

FIND = layout_finder(Columns())
QUESTIONS = st.sampled_from(["a", " a ", "b\r\nc", "é"])
ANSWERS = st.sampled_from([None, "", "null", "1", "2,5", "x\n#### 1", '{"inputs": ["1"], "outputs": ["1"]}'])
ABILITIES = st.sampled_from([None, "MATH", "code", "logic"])
MESSAGES = st.builds(
    lambda before, question: [*before, {"role": "user", "content": question}],
    st.lists(st.just({"role": "system", "content": "s"}), max_size=2),
    QUESTIONS,
)
VERL = st.fixed_dictionaries(
    {
        "prompt": MESSAGES,
        "reward_model": st.none() | st.fixed_dictionaries({"ground_truth": ANSWERS}),
        "ability": ABILITIES,
        "data_source": st.sampled_from([None, "", "s"]),
    }
)
RAW = st.fixed_dictionaries({"question": QUESTIONS, "answer": ANSWERS, "ability": ABILITIES})
FLOATS = st.fixed_dictionaries({"problem": QUESTIONS, "answer": st.none() | st.floats()})
TYPED = {
    VERL: {
        "prompt": [{"role": "user", "content": "q"}],
        "reward_model": {"ground_truth": "1"},
        "ability": "math",
        "data_source": "s",
    },
    RAW: {"question": "q", "answer": "1", "ability": "math"},
    FLOATS: {"problem": "q", "answer": 1.0},
}


@pytest.mark.parametrize("layout", TYPED, ids=["verl", "raw", "floats"])
@settings(derandomize=True, max_examples=30, deadline=None)
@given(data=st.data())
def test_checking_by_column_equals_checking_by_row(layout, data):
    rows = data.draw(st.lists(layout, min_size=1, max_size=8))
    block = Block(range(len(rows)), pa.array([TYPED[layout], *rows])[1:])
    assert facts_by_column(block, FIND) == facts_by_row(block, FIND)


def test_a_bad_row_deep_in_a_table_is_named(load):
    rows = [{"question": f"q{index}", "answer": "1"} for index in range(9000)]
    rows[8500]["question"] = None
    with pytest.raises(UserError, match=r"a\.parquet, row 8501: the question is empty"):
        load(rows, "a.parquet")

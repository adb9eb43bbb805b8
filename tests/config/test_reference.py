import re
from pathlib import Path

import yaml

from prime_megatron.config import load_config
from prime_megatron.config.keys import config_keys
from prime_megatron.config.reference import reference
from prime_megatron.settings.credit import CreditConfig

PAGE = Path(__file__).parents[2] / "docs" / "config.md"


def entries():
    """Each key's default, values and meaning, by its dotted name."""
    found = {}
    sections = dict(re.findall(r"(?s)## `(\w+)`\n\n(.*?)\n(?:\n|$)", reference()))
    for name, text in sections.items():
        for key, *parts in re.findall(r"(?m)^- `([\w.]+)`†? \((required|`.*?`)(?:; (.*?))?\): (.*)", text):
            found[f"{name}.{key}"] = parts
    for name, text in sections.items():
        for keys in re.findall(r"(?m)^- (.*): as in \[`actor`\]", text):
            found |= {f"{name}.{key}": found[f"actor.{key}"] for key in re.findall(r"\w+", keys)}
    return found


def test_the_page_is_current():
    stale = PAGE.read_text(encoding="utf-8") != reference()
    assert not stale, "run: python -m prime_megatron.config.reference > docs/config.md"


def test_every_key_has_a_meaning_and_a_default_that_reads_back():
    found = entries()
    fields = dict(config_keys()) | dict(config_keys(CreditConfig, "credit.NAME."))
    del fields["credit"]
    assert found.keys() == fields.keys()
    for key, field in fields.items():
        default, _, meaning = found[key]
        assert meaning, key
        if not field.is_required():
            assert yaml.safe_load(default.strip("`")) == field.get_default(call_default_factory=True), key


def test_values_show_choices_and_bounds():
    found = entries()
    assert found["rollout.top_p"][1] == ">0 and ≤1"
    assert found["reward_model.credit_assignment"][1] == ">0, `strict min-form`, `sum`, `gamma-decay`"
    assert found["actor.loss"][1] == "`vanilla`, `gspo`, `cispo`, `file.py:name`"
    assert found["cluster.cpus_per_gpu"][1] == "1 to 1024"


def test_the_example_loads(tmp_path):
    (tmp_path / "mine.yaml").write_text(reference().split("```yaml\n")[1].split("```")[0])
    config = load_config(str(tmp_path / "mine.yaml"))
    assert (config.data.train_files, config.parallel.tensor) == (["problems.jsonl"], 2)

"""What programs may rely on. A name may gain a parameter with a default, at the end; nothing else may change."""

import ast
import inspect
import json
from collections import Counter
from pathlib import Path
from pkgutil import resolve_name

import pytest

import prime_megatron
from prime_megatron import algorithms
from prime_megatron.cli import main
from prime_megatron.config.keys import config_keys
from prime_megatron.settings.hooks import ARGUMENTS

PINNED = json.loads((Path(__file__).parent / "fixtures/public_names.json").read_text())


def parameters(name):
    found = inspect.signature(resolve_name(f"prime_megatron.{name}")).parameters.values()
    return [f"{'*' * (each.kind is each.KEYWORD_ONLY)}{each.replace(annotation=each.empty)}" for each in found]


def defaults():
    keys = [(key, field) for key, field in config_keys() if not field.is_required()]
    return {key: field.get_default(call_default_factory=True) for key, field in keys}


@pytest.mark.parametrize(("name", "pinned"), PINNED["signatures"].items())
def test_a_signature_only_grows(name, pinned):
    found = parameters(name)
    assert found[: len(pinned)] == pinned and all("=" in each for each in found[len(pinned) :])


def test_every_export_is_pinned():
    exported = {*prime_megatron.__all__, *(f"algorithms.{name}" for name in algorithms.__all__)}
    assert exported - PINNED["signatures"].keys() == {
        "UserError",
        "ProcessRewardModelWorker",  # made by from_pretrained
        *("CreditSource", "CreditBatch", "Rows"),  # subclassed, or made by the trainer
    }
    assert issubclass(prime_megatron.UserError, ValueError)


def test_config_keys_keep_their_defaults_and_hooks_their_arguments():
    assert {key: defaults().get(key, "missing") for key in PINNED["defaults"]} == PINNED["defaults"]
    assert all(set(names) <= set(ARGUMENTS[key]) for key, names in PINNED["hooks"].items())


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"prime-megatron {prime_megatron.__version__}\n"


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in Path(prime_megatron.__file__).parent.rglob("*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []

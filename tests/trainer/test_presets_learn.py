"""The presets that a new user runs first do learn. Each test ends as soon as that is beyond chance."""

from pathlib import Path
from statistics import fmean

import pytest

from prime_megatron.config import load_config
from prime_megatron.errors import NotFetched
from prime_megatron.models.hub import fetch_model
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.inputs.rl import Inputs
from prime_megatron.trainer.rl import open_trainer

pytestmark = pytest.mark.slow
CHAIN = Path(__file__).parents[1] / "fixtures/chain"


def train_until(config, accuracy, steps):
    """Each step's training accuracy, until the mean of two in a row reaches `accuracy`. Fails after `steps`."""
    inputs, accuracies, position = Inputs.load(config), [], 0
    with open_trainer(Context(inputs.config), inputs) as trainer:
        for step in range(1, steps + 1):
            position, metrics = trainer.step(step, position, config.run.total_steps)
            accuracies.append(metrics["reward/acc"])
            if step > 1 and fmean(accuracies[-2:]) >= accuracy:
                return accuracies
    pytest.fail(f"training accuracy did not reach {accuracy:.0%}: {accuracies}")


def test_the_quickstart_triples_its_accuracy():
    config = load_config("quickstart", ["data.val_files=[]"])
    try:
        fetch_model(config.model.path)
    except NotFetched as error:
        pytest.skip(str(error))
    assert fmean(train_until(config, 0.1, config.run.total_steps)[:2]) < 0.07


def test_the_demos_min_form_run_learns():
    models = [f"model.path={CHAIN}/model", f"reward_model.path={CHAIN}/reward_model", "data.val_files=[]"]
    accuracies = train_until(load_config("chain_min", models), 0.4, 45)
    assert fmean(accuracies[:2]) < 0.2

"""Refuses an RL run in which a source of reward could never reach the policy."""

from prime_megatron.config import Config
from prime_megatron.config.sources import NamedSource, create_sources
from prime_megatron.credit.implicit import Implicit
from prime_megatron.credit.source import RewardSource
from prime_megatron.credit.turns import TurnCredit
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.environment_class import environment_traits
from prime_megatron.errors import UserError
from prime_megatron.recipes import Dapo, Distill, Prime, Pure
from prime_megatron.recipes.arguments import advantages_of
from prime_megatron.settings.hooks import load_hook


def has_own_grader(config: Config) -> bool:
    """Return whether a reward function or the environment's `grade()` grades. Rows then need no answer."""
    return bool(config.reward.function) or environment_traits(config.rollout).grades


def check_answers(config: Config, train: Dataset) -> None:
    """Refuse data that leaves the built-in verifiers nothing to compare with."""
    if has_own_grader(config) or not (why := _why_answers_are_needed(config)):
        return
    if unread := files_without_answer_column(train):
        raise UserError(
            f"{unread[0]} has no column that is recognised as the answer, and {why}. Name that column in "
            "data.columns.answer. If its prompts are meant to have no answers, give it an empty column `answer`."
        )
    if _needs_every_answer(config):
        train.require_answers(why)
    if train.missing_answers == len(train):
        raise UserError(
            f"None of the {len(train):,} training rows has an answer (the first: {train.place(0)}), and {why}. "
            "`prime-megatron data` shows how a file is read, and data.columns.answer names the answers' column."
        )


def _why_answers_are_needed(config: Config) -> str | None:
    """Name what learns from the outcomes, or return None if nothing has to."""
    algorithm, recipe = config.algorithm, config.recipe
    for each in create_sources(config):
        if each.name and (each.source.needs_answers or _learns_from_accuracy(each)):
            return f"credit.{each.name} learns from outcomes"
    if algorithm.advantage == "none":
        return None
    exceptions = ["algorithm.advantage is none"] if config.credit else []
    if isinstance(recipe, Pure | Distill):
        if not algorithm.verifiable_reward_coef:
            return None
        exceptions.append("algorithm.verifiable_reward_coef is 0")
    elif "algorithm.name" in config.own_code and recipe.reward_model in ("step", "teacher"):
        return None  # it may learn from that model alone
    return f"{algorithm.title} learns from outcomes" + (f" unless {' or '.join(exceptions)}" if exceptions else "")


def _needs_every_answer(config: Config) -> bool:
    is_prime_or_dapo = config.algorithm.advantage != "none" and isinstance(config.recipe, Prime | Dapo)
    return is_prime_or_dapo or any(_learns_from_accuracy(each) for each in create_sources(config) if each.name)


def _learns_from_accuracy(each: NamedSource) -> bool:
    return isinstance(each.source, RewardSource) and each.source.needs_accuracy


def files_without_answer_column(dataset: Dataset) -> list[str]:
    return [
        file["name"]
        for file in dataset.files()
        if file["layouts"] and all("-> no answer" in layout for layout in file["layouts"])
    ]


def check_turns_are_taken(config: Config) -> None:
    """Refuse turn credit in a run whose responses have one turn."""
    for each in create_sources(config):
        if isinstance(each.source, TurnCredit) and not config.rollout.has_environment:
            raise UserError(
                f"credit.{each.name} compares turns, which needs a rollout.environment and a rollout.max_turns above 1."
            )


def check_process_rewards_are_read(config: Config) -> None:
    """Refuse a run that would train or load a reward model for nothing."""
    algorithm, settings, source = config.algorithm, config.reward_model, config.recipe.source()
    if not source:
        return
    if "algorithm.advantage" in config.own_code:
        function = load_hook("algorithm.advantage", str(algorithm.advantage))
    else:
        function = advantages_of(config.recipe, f"algorithm.name ({algorithm.name})")
    instead = "To train on the outcomes alone, set algorithm.name to rloo or grpo."
    if "process_rewards" not in function.names:
        raise UserError(
            f"{algorithm.title} computes process rewards, but {function.label} does not take `process_rewards`, so "
            f"they would never be read. Add that argument. {instead}"
        )
    if getattr(function.function, "__func__", None) is Prime.group_advantages and not algorithm.reward_dpo_coef:
        raise UserError(f"algorithm.reward_dpo_coef is 0, so the reward model's rewards would never be read. {instead}")
    is_the_reference = (settings.path or config.model.path) == (settings.ref_path or config.model.path)
    if isinstance(source, Implicit) and settings.update == "none" and is_the_reference:
        raise UserError(
            "reward_model.update is none, and the reward model is its own reference, so its rewards would stay 0. "
            f"Name a trained one in reward_model.path. {instead}"
        )

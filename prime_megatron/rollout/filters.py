"""Which groups are trained on. A filter takes one group's `acc`, `scores`, `lengths` and `truncated`, each [n]."""

from functools import partial

import torch
from torch import Tensor

from prime_megatron.errors import UserError
from prime_megatron.rollout.groups import Group, Verdict, accuracies
from prime_megatron.settings.algorithm import AlgorithmConfig
from prime_megatron.settings.hooks import ARGUMENTS, load_hook
from prime_megatron.support.user_code import NamedCall


def accuracy(acc: Tensor, truncated: Tensor, config: AlgorithmConfig) -> bool:
    within = config.accuracy_lower_bound - 1e-9 <= acc.mean().item() <= config.accuracy_upper_bound + 1e-9
    return within and not (config.filter_truncated and truncated.any())


def mixed(acc: Tensor, scores: Tensor) -> bool:
    outcomes = scores if acc.isnan().any() else acc
    return bool((outcomes != outcomes[0]).any())


class Filter:
    def __init__(self, config: AlgorithmConfig) -> None:
        built_in = {"none": lambda: True, "accuracy": partial(accuracy, config=config), "mixed": mixed}
        self._name, key = config.filter, "algorithm.filter"
        if config.filter in built_in:
            self._keep = NamedCall(config.filter, built_in[config.filter], ARGUMENTS[key])  # type: ignore[arg-type]
        else:
            self._keep = load_hook(key, config.filter)
        self.needs_accuracy = self._name != "mixed" and "acc" in self._keep.names

    def __call__(self, group: Group) -> Verdict:
        """Return `passed`, or else the reason that the metrics count the group under."""
        acc = accuracies(group.grades)
        if self.needs_accuracy and acc.isnan().any():
            return "passed"  # so that sampling ends, and the trainer refuses the grades on every rank
        if self._name in ("accuracy", "mixed") and all(grade.status == "no_ground_truth" for grade in group.grades):
            return "passed"
        given = {
            "acc": acc.clone(),
            "scores": torch.tensor(group.scores, dtype=torch.float64),
            "lengths": torch.tensor(group.lengths),
            "truncated": torch.tensor(group.truncated),
        }
        keep = self._keep(given)
        if getattr(keep, "shape", ()) != () or keep not in (False, True):
            raise UserError(f"{self._keep.label} must return one bool for a group, and gave {keep!r:.200}")
        if keep:
            return "passed"
        if self._name == "accuracy" and self._keep(given | {"truncated": torch.zeros(1)}):
            return "truncated"
        return "all_wrong" if acc.max() <= 0 else "all_right" if acc.min() >= 1 else "out_of_bounds"

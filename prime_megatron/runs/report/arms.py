"""Sorting runs into arms. An arm is one experiment: the runs whose configs differ only by the seed."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from prime_megatron.errors import UserError
from prime_megatron.runs.report.folders import Run

_INCIDENTAL_KEYS = re.compile(r"run\.(seed|dir)$|cluster\.job_name$|(tracking|checkpoint)\.")


@dataclass(frozen=True, eq=False)
class Arm:
    """The runs of one experiment, each with a seed of its own."""

    name: str
    runs: list[Run]


def find_arms(runs: Sequence[Run], labels: Mapping[str, str]) -> list[Arm]:
    """Sort the runs into arms, in the order of their first runs. `labels` gives some of the arms other names."""
    groups = [seeds for alike in _grouped(runs, _experiment) for seeds in _independent_seeds(alike)]
    groups.sort(key=lambda group: runs.index(group[0]))
    names = [_shared_name(group) for group in groups]
    taken = Counter(names)
    arms = [Arm(name if taken[name] == 1 else group[0].name, group) for name, group in zip(names, groups, strict=True)]
    for name in labels:
        arm_named(arms, name, "--label")
    arms = [replace(arm, name=labels.get(arm.name, arm.name)) for arm in arms]
    for label in labels.values():
        if sum(arm.name == label for arm in arms) > 1:
            raise UserError(f"--label gives two arms the name {label!r}.")
    return arms


def arm_named(arms: Sequence[Arm], name: str, option: str) -> Arm:
    for arm in arms:
        if arm.name == name:
            return arm
    raise UserError(f"{option} {name!r} names no arm. The arms are: {', '.join(arm.name for arm in arms)}.")


def separation_notes(arms: Sequence[Arm]) -> Iterator[str]:
    """Say why runs that look like seeds of one experiment are in different arms."""
    for index, arm in enumerate(arms):
        run = arm.runs[0]
        for other in (earlier.runs[0] for earlier in arms[:index]):
            seed = run.settings.get("run.seed")
            if _stem(run) != _stem(other) or seed == other.settings.get("run.seed"):
                continue
            keys = sorted({key for key, _ in _compared_settings(run) ^ _compared_settings(other)})
            if keys:
                listed = ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
                yield f"{other.name} and {run.name} are in different arms, since their configs differ in {listed}."
                break


def _grouped(runs: Sequence[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _compared_settings(run: Run) -> frozenset[tuple[str, str]]:
    return frozenset((key, value) for key, value in run.settings.items() if not _INCIDENTAL_KEYS.match(key))


def _experiment(run: Run) -> Hashable:
    return _compared_settings(run) if "run.seed" in run.settings else run


def _independent_seeds(alike: list[Run]) -> list[list[Run]]:
    """Split runs with equal configs until no arm has a seed twice, or two validation sets.

    That happens when the code or the data changed between two sweeps. A repeated seed would narrow the interval.
    """

    def is_one_arm(runs: list[Run]) -> bool:
        seeds, validations = {run.settings.get("run.seed") for run in runs}, {run.validation for run in runs}
        return len(seeds) == len(runs) and len(validations - {None}) <= 1

    if is_one_arm(alike):
        return [alike]
    by_name = _grouped(alike, _stem)
    return [arm for runs in by_name for arm in ([runs] if is_one_arm(runs) else [[run] for run in runs])]


def _stem(run: Run) -> str:
    """Return a run's name without its seed: `prime` for prime-seed3, prime/s3, prime_3 and seed3/prime."""
    seed = re.escape(run.settings.get("run.seed", ""))
    for mention in (rf"seed[-_=]?0*{seed}", rf"(?<![^\W_])s0*{seed}", rf"(?<![0-9])0*{seed}"):
        if found := list(re.finditer(rf"[-_/., ]?{mention}(?![0-9])", run.name, re.IGNORECASE)):
            before, after = run.name[: found[-1].start()], run.name[found[-1].end() :]
            return before + after if before else after[1:]
    return run.name


def _shared_name(runs: Sequence[Run]) -> str:
    if len(runs) == 1:
        return runs[0].name
    stem, count = Counter(map(_stem, runs)).most_common(1)[0]
    if stem and count > 1:
        return stem
    if not stem:  # the folders are named by their seeds alone
        return runs[0].folder.parent.name
    return runs[0].name

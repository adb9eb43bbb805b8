"""The reasons for having no effect that keys of several sections share."""

from prime_megatron.settings.usage import GENERATING, SFT, TRAIN, TRAIN_PRM, Instead, Unused

NO_VALIDATION = Unused("there are no data.val_files", lambda run: not run.config.data.val_files)
NO_CODE = Unused("no row is a code problem", lambda run: not run.has_code, GENERATING)
NO_FILTER = Unused("algorithm.filter is none", lambda run: run.config.algorithm.filter == "none")
NO_REFERENCE = Unused("the run has no reference model", lambda run: not run.offloads("reference"), TRAIN)
NO_REWARD_MODEL = Unused("{config.algorithm.name} loads no reward model here", lambda run: not run.source, TRAIN)
NO_IMPLICIT_MODEL = Unused(
    "{config.algorithm.name} has no implicit reward model", lambda run: run.source not in ("implicit", "own"), TRAIN
)
NO_STEP_SCORES = Unused(
    "{config.algorithm.name} has no step PRM here", lambda run: run.source not in ("prm", "function", "own"), TRAIN
)
NOT_IN_SFT = Instead(SFT, "`sft` makes one update a step on plain rows, with the optimizer of `actor`")
NOT_IN_TRAIN_PRM = Instead(TRAIN_PRM, "`train-prm` takes its optimizer and its batch sizes from `prm_training`")

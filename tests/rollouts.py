"""A rollout without the training that follows it."""


def first_rollout(trainer):
    trainer.generation.sync_weights(trainer.policy.model.tensors)
    return trainer.generation.generate(1, 0)

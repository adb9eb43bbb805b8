"""Sets up a `train` run's generation, on its own ranks or on rollout ranks, from the run's config and inputs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from prime_megatron.config import Config
from prime_megatron.distributed.channel import RolloutChannel
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import choose_dtype, join_world, require_agreement
from prime_megatron.models.files import WeightReader
from prime_megatron.rewards.grading import Grader
from prime_megatron.rollout.colocated import ColocatedGeneration
from prime_megatron.rollout.generation import Generation
from prime_megatron.rollout.remote import RemoteGeneration, TrainerHooks
from prime_megatron.rollout.sampling import closing_environment, environment_notes, start_sampler
from prime_megatron.rollout.sections import RolloutSections
from prime_megatron.rollout.server import RolloutServer
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.inputs.identity import Identity
from prime_megatron.trainer.inputs.rl import Inputs, open_grader


def split_ranks(config: Config, identity: Identity) -> RolloutChannel:
    """Divide the job into training ranks and rollout ranks, once all agree on what they have read."""
    device = join_world()
    config.rollout.training_ranks(dist.get_world_size())
    for key, fingerprint in identity.fingerprints.items():
        require_agreement(f"contents of {key}", fingerprint)
    require_agreement("dtype", str(choose_dtype(config.model.dtype, device)))
    return RolloutChannel(config.rollout.ranks)


def serve_rollouts(inputs: Inputs, channel: RolloutChannel, supervision: Supervision) -> None:
    """Generate and grade on a rollout rank, until the training ranks dismiss it."""
    server = RolloutServer(RolloutSections.of(inputs.config), inputs.train, inputs.validation, channel, supervision)
    with open_grader(inputs.config, inputs.has_code) as grader:
        server.serve(inputs.folders["policy"], inputs.tokenizer, grader)


@contextmanager
def open_generation(context: Context, inputs: Inputs, channel: RolloutChannel | None = None) -> Iterator[Generation]:
    """Start generation on a training rank. Do so before loading a model: vLLM measures the free memory as it starts."""
    if channel:
        yield _remote_generation(context, inputs, channel)
        return
    with open_grader(context.config, inputs.has_code) as grader:
        context.log.say(f"Grading: {grader.describe()}.")
        generation = colocated_generation(context, inputs, grader)
        context.log.say(*environment_notes(generation.engine))
        with closing_environment(generation.engine):
            yield generation
            generation.close()


def colocated_generation(context: Context, inputs: Inputs, grader: Grader) -> ColocatedGeneration:
    """Start an engine on this training rank."""
    sections, folder = RolloutSections.of(context.config), inputs.folders["policy"]
    architecture = WeightReader(folder).architecture
    sampler = start_sampler(
        sections, folder, architecture, inputs.tokenizer, grader, context.heartbeat, context.stop_requested
    )
    return ColocatedGeneration(sections, inputs.train, inputs.validation, sampler, context.offloader)


def _remote_generation(context: Context, inputs: Inputs, channel: RolloutChannel) -> RemoteGeneration:
    def warn(message: str) -> None:
        context.log.warn(context.log.step, message)

    hooks = TrainerHooks(context.offloader, context.heartbeat, context.stop_requested, warn)
    sections, specs = RolloutSections.of(context.config), WeightReader(inputs.folders["policy"]).specs
    generation = RemoteGeneration(sections, inputs.train, inputs.validation, channel, specs, hooks)
    context.stop_requested = generation.stop_requested  # the loop has to hear of the rollout ranks too
    return generation

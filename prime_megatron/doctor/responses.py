"""Pauses an engine in the middle of its responses, and compares what it then gives with the trainer's own passes."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from prime_megatron.distributed.world import gather
from prime_megatron.errors import RunError
from prime_megatron.rollout.engines.interface import Engine, Request, Response, Sampling

if TYPE_CHECKING:
    from prime_megatron.trainer.rl import RlTrainer

_RESPONSES = 2


def paused_response_faults(
    trainer: "RlTrainer", engine: Engine, prompt_length: int, gap_limit: float, replays: bool
) -> list[str]:
    """List the faults that a pause shows. With `replays`, the engine must report experts that the trainer follows."""
    from prime_megatron.backend.packing import Sequences

    policy, config = trainer.policy, trainer.config
    shape = policy.model.architecture
    prompt = [position % shape.vocab_size for position in range(prompt_length)]
    sampling = Sampling(config.max_length - prompt_length, frozenset(), config.rollout.temperature)
    seeds = [engine.replica * _RESPONSES + number for number in range(_RESPONSES)]
    own = _generate_with_a_pause(trainer, engine, Request(0, prompt, seeds, sampling, may_pause=True))
    pairs = [pair for replica in gather(own if engine.leads else []) for pair in replica]
    if not any(begun.token_ids and not begun.finished for begun, _ in pairs):
        return ["the engine could not be paused in the middle of a response"]
    for begun, whole in pairs:
        if whole.token_ids[: len(begun.token_ids)] != begun.token_ids or len(whole.token_ids) != sampling.max_tokens:
            return ["a paused response did not go on from its tokens to its full length"]

    responses = [whole for _, whole in pairs]
    tokens = torch.tensor([response.token_ids for response in responses])
    sequences = Sequences([prompt], [0] * len(responses), list(tokens[:, :-1]))

    def log_probs(experts: Tensor | None) -> Tensor:
        # A token's experts were chosen at the token before it, which is what is fed in.
        rows = None if experts is None else list(experts[:, 1:])
        return policy.log_probs_of(replace(sequences, experts=rows), tokens.flatten())

    sampled, plain = torch.tensor([response.log_probs for response in responses]).flatten(), log_probs(None)
    faults = []
    if not (gap := float((plain - sampled).abs().mean())) <= gap_limit:
        faults.append(f"across a pause, the engine's log-probs are {gap:.2g} from the trainer's (limit {gap_limit:g})")
    if not torch.equal(plain, log_probs(None)):
        faults.append("two passes of one model over the same tokens differ, so its sums have no fixed order")
    if not replays:
        return faults

    size = sampling.max_tokens * shape.layers * shape.experts_per_token
    unreported = bytes(shape.experts_per_token)  # a single 0 is the last of 256 experts
    if any(len(response.experts) != size or unreported in response.experts for response in responses):
        return [*faults, "router replay: the engine did not report the experts of every token of a paused response"]
    experts = torch.tensor([list(response.experts) for response in responses], dtype=torch.uint8)
    experts = experts.view(*tokens.shape, -1)
    # Rounding changes a few choices at most. The experts of the neighbouring tokens show what wrong ones would do.
    right, wrong = (float((log_probs(each) - plain).abs().mean()) for each in (experts, experts.roll(1, 1)))
    if wrong == right == 0:
        faults.append("router replay: the trainer ignores the experts that it is given")
    elif not right < wrong / 2:
        faults.append("router replay: the experts that the engine reports are not those of its tokens")
    return faults


def _generate_with_a_pause(trainer: "RlTrainer", engine: Engine, request: Request) -> list[tuple[Response, Response]]:
    """Return each response at the pause and at its end. The engine sleeps in between, as between two steps."""

    def wake() -> None:
        with trainer.context.offloader.phase("sync", "policy"):
            engine.wake(trainer.policy.model.tensors())

    wake()
    engine.submit(request)
    finished = engine.advance()
    begun = (finished or engine.pause())[request.id]
    engine.sleep()
    wake()
    if not finished:
        engine.submit(replace(request, begun=begun))
    for _ in range(_RESPONSES * request.sampling.max_tokens):
        finished = finished or engine.advance()
    engine.sleep()
    if not finished:
        raise RunError("the engine did not finish a response that it had paused")
    return list(zip(begun, finished[request.id], strict=True))

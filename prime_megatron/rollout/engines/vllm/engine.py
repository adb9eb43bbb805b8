"""vLLM as the rollout engine, in the trainer's own processes and on its GPUs."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from prime_megatron.errors import RunError
from prime_megatron.models.architecture import Architecture
from prime_megatron.rollout.engines.interface import CacheUse, Request, Response
from prime_megatron.rollout.engines.vllm.all_reduce import custom_all_reduce_fault
from prime_megatron.rollout.engines.vllm.scheduling import GROWTH_TOKENS, RunningRequests
from prime_megatron.rollout.engines.vllm.startup import start_vllm
from prime_megatron.rollout.engines.vllm.weights import load_weights
from prime_megatron.settings.rollout import RolloutConfig, check_vllm_temperature

# An `advance` counts steps, not seconds, so that the ranks of a replica stay together.
STEPS_PER_ADVANCE = 32


class _Group(NamedTuple):
    request: Request
    responses: list[Response]


class VllmEngine:
    """An `Engine` that runs vLLM on `config.tensor_parallel` consecutive ranks. It starts asleep."""

    reproducible = False

    def __init__(
        self,
        folder: Path,
        architecture: Architecture,
        config: RolloutConfig,
        *,
        dtype: torch.dtype,
        max_length: int,
        seed: int,
    ) -> None:
        self._vllm = start_vllm(folder, architecture, config, dtype=dtype, max_length=max_length, seed=seed)
        self.replica, position = divmod(dist.get_rank(), config.tensor_parallel)
        self.replicas = dist.get_world_size() // config.tensor_parallel
        self.leads = position == 0
        self._architecture = architecture
        self._expert_bytes = architecture.layers * architecture.experts_per_token * config.router_replay
        self._groups: dict[int, _Group] = {}
        self._waiting: deque[tuple[int, int]] = deque()  # a group's id, and the response's number in it
        self._running = RunningRequests(self._vllm, config.max_sequences)
        self._recently_ended = 0
        free_bytes_awake = _free_bytes()
        self.sleep()
        self._awake_bytes = _free_bytes() - free_bytes_awake

    def wake(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        if not self._vllm.is_sleeping():
            self._drain()
        # The KV cache comes last, so that the trainer can give up its own weights at the end of the stream.
        self._take_memory("weights")
        self._vllm.apply_model(lambda model: load_weights(model, weights, shape=self._architecture))
        self._take_memory("kv_cache")
        if not self._vllm.reset_prefix_cache():
            raise RunError("vLLM could not reset its prefix cache, which was computed with the old weights")

    def room(self) -> int:
        """Count the responses that could start now, and those that will have ended by the time new groups arrive."""
        fitting = max(self._running.spare_tokens(), 0) // self._running.cost.at(GROWTH_TOKENS)
        can_start = min(self._running.free_slots, fitting)
        if not self._running:
            can_start = max(can_start, 1)
        return can_start + 2 * self._recently_ended - len(self._waiting)

    def submit(self, request: Request) -> None:
        check_vllm_temperature(request.sampling.temperature)
        responses = [
            with_experts(
                replace(each, token_ids=[*each.token_ids], log_probs=[*each.log_probs]), None, self._expert_bytes
            )
            for each in request.beginnings
        ]
        self._groups[request.id] = _Group(request, responses)
        self._waiting += [(request.id, index) for index, response in enumerate(responses) if not response.finished]

    def advance(self) -> dict[int, list[Response]]:
        finished, self._recently_ended = {}, 0
        self._start_waiting()
        for _ in range(STEPS_PER_ADVANCE):
            if not self._groups:
                break
            ended = [id for output in self._running.step() if (id := self._record(output)) is not None]
            for id in dict.fromkeys(ended):
                if all(each.finished for each in self._groups[id].responses):
                    finished[id] = self._groups.pop(id).responses
            if ended:
                self._recently_ended += len(ended)
                self._start_waiting()
        return finished

    def pause(self) -> dict[int, list[Response]]:
        unfinished = {id: group.responses for id, group in self._groups.items()}
        self.abort(unfinished)
        return unfinished

    def abort(self, ids: Iterable[int]) -> None:
        for id in ids:
            if id in self._groups:
                for index in range(len(self._groups[id].responses)):
                    if _name(id, index) in self._running:
                        self._end(id, index)
                del self._groups[id]
        self._waiting = deque(each for each in self._waiting if each[0] in self._groups)

    def take_cache_use(self) -> CacheUse:
        return self._running.take_cache_use()

    def sleep(self) -> None:
        self._drain()
        self._vllm.sleep(level=2)

    def close(self) -> None:
        from vllm.distributed import destroy_model_parallel

        # vLLM unmaps its memory when it frees it, at the latest as the process ends. Asleep, that crashes.
        self._take_memory("weights")
        self._take_memory("kv_cache")
        # Not the engine's own shutdown, which also destroys the trainer's default process group.
        self._vllm.model_executor.shutdown()
        destroy_model_parallel()

    def faults(self) -> list[str]:
        """List what is wrong among the things that only a GPU can confirm. `doctor` asks after some training."""
        if not torch.cuda.is_available():
            return []
        config = self._vllm.vllm_config
        compilation, sequences = config.compilation_config, config.scheduler_config.max_num_seqs
        share = config.cache_config.gpu_memory_utilization * torch.cuda.mem_get_info()[1]
        expandable = "expandable_segments:True" in torch._C._accelerator_getAllocatorSettings()
        found = {
            "vLLM fuses its all-reduce through FlashInfer": compilation.pass_config.fuse_allreduce_rms,
            f"vLLM has no CUDA graph for {sequences} sequences": (
                not config.model_config.enforce_eager and compilation.max_cudagraph_capture_size < sequences
            ),
            f"asleep, vLLM gives back {self._awake_bytes / 2**30:.1f} of its {share / 2**30:.1f} GiB": (
                self._awake_bytes < share / 2
            ),
            "the trainer's memory is not in expandable segments": (
                expandable and not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
            ),
        }
        faults = [fault for fault, present in found.items() if present]
        if fault := custom_all_reduce_fault():
            faults.append(fault)
        return faults

    def _start_waiting(self) -> None:
        """Start responses while the KV cache has room. vLLM would start more, and preempt them as they grow."""
        if not self._waiting or not self._running.free_slots:
            return
        spare = self._running.spare_tokens()
        while self._waiting and self._running.free_slots:
            id, index = self._waiting[0]
            request, responses = self._groups[id]
            begun = responses[index].token_ids
            soon = len(request.prompt_ids) + min(len(begun) + GROWTH_TOKENS, request.sampling.max_tokens)
            spare -= self._running.cost.at(soon)
            if spare < 0 and self._running:
                return
            self._waiting.popleft()
            # A request for each response: with n > 1, vLLM would use the seeds s, s + 1, ... instead of ours.
            self._running.add(_name(id, index), request.prompt_ids + begun, _parameters(request, index, len(begun)))

    def _record(self, output: Any) -> int | None:
        """Add vLLM's new tokens to their response. Returns the id of its group if that ends the response."""
        id, index = map(int, output.request_id.split("/"))
        (request, responses), (completion,) = self._groups[id], output.outputs
        response = responses[index]
        response.token_ids.extend(completion.token_ids)
        response.log_probs.extend(completion.logprobs.logprobs)
        # Not vLLM's own stop strings, which need its tokenizer and may keep tokens from after the string.
        strings = request.sampling.stop_strings
        reached = bool(strings and strings.reached(response.token_ids, response.transcript.last_turn_start))
        if not output.finished and not reached:
            return None
        if output.finished and completion.finish_reason not in ("stop", "length"):
            raise RunError(f"vLLM ended a response with the reason {completion.finish_reason!r}")
        responses[index] = replace(
            response, truncated=completion.finish_reason == "length" and not reached, finished=True
        )
        self._end(id, index)
        return id

    def _end(self, id: int, index: int) -> None:
        """Take a running response out of vLLM, with the experts that were chosen for its new tokens."""
        request, responses = self._groups[id]
        routed = self._running.end(_name(id, index))
        if responses[index].finished or request.may_pause:  # otherwise vLLM has kept its tokens to itself
            responses[index] = with_experts(responses[index], routed, self._expert_bytes)

    def _drain(self) -> None:
        # On a GPU vLLM schedules one step ahead. The first of these collects that step, and the second lets the
        # model runner forget the last requests, while the memory that they refer to is still there.
        self.abort(list(self._groups))
        self._vllm.step()
        self._vllm.step()
        self._recently_ended = 0

    def _take_memory(self, part: str) -> None:
        if part not in self._vllm.model_executor.sleeping_tags:
            return
        _empty_cache()  # vLLM takes memory from the driver, which does not see what torch keeps for reuse
        try:
            self._vllm.wake_up([part])
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            raise torch.OutOfMemoryError(
                f"no room to wake vLLM's {part}: lower rollout.gpu_memory_utilization, or offload more of the trainer"
            ) from error


def _name(group_id: int, index: int) -> str:
    return f"{group_id}/{index}"


def _parameters(request: Request, index: int, begun_tokens: int) -> Any:
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    sampling, seed = request.sampling, request.seeds[index]
    streams = sampling.stop_strings or request.may_pause
    return SamplingParams(
        # With its first seed, a response that goes on would draw its first numbers again.
        seed=random.Random(f"{seed}/{begun_tokens}").getrandbits(63) if begun_tokens else seed,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k or 0,
        max_tokens=sampling.max_tokens - begun_tokens,
        stop_token_ids=sorted(sampling.stop_ids),
        ignore_eos=True,  # or the checkpoint's EOS ids are added to the stop ids
        logprobs=0,  # the sampled token's only
        flat_logprobs=True,  # not a dict and an object for every token
        detokenize=False,
        output_kind=RequestOutputKind.DELTA if streams else RequestOutputKind.FINAL_ONLY,
        skip_clone=True,
        routed_experts_prompt_start=len(request.prompt_ids) + begun_tokens - 1,
    )


def with_experts(response: Response, routed: np.ndarray | None, token_bytes: int) -> Response:
    """Append the experts of the response's newest tokens, which vLLM reports only on a GPU. Without them, zeros."""
    size = len(response.token_ids) * token_bytes
    if routed is None:
        return replace(response, experts=response.experts.ljust(size, b"\0"))
    experts = response.experts + (routed + 1).astype(np.uint8).tobytes()
    if len(experts) != size:
        raise RunError(
            f"vLLM reported experts of the shape {routed.shape} for a response of {len(response.token_ids)} tokens. "
            "Set rollout.router_replay=false to do without them"
        )
    return replace(response, experts=experts)


def _empty_cache() -> None:
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0

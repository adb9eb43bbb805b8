"""vLLM as the rollout engine, in the trainer's own processes and on its GPUs."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from prime_megatron.config.rollout import RolloutConfig, check_vllm_temperature
from prime_megatron.errors import RunError
from prime_megatron.models.architecture import Architecture
from prime_megatron.rollout.engines.interface import Request, Response, StopStrings
from prime_megatron.rollout.engines.vllm.startup import start_vllm
from prime_megatron.rollout.engines.vllm.weights import load_weights

# All replicas meet after each `advance`. It counts steps, not seconds, so that the ranks of a replica stay together.
STEPS_PER_ADVANCE = 32


class VllmEngine:
    """Implements `Engine`. A replica is `config.tensor_parallel` consecutive ranks. It starts asleep."""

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
        self._groups: dict[int, list[Response]] = {}
        self._stop_strings: StopStrings | None = None
        free_bytes_awake = _free_bytes()
        self.sleep()
        self._awake_bytes = _free_bytes() - free_bytes_awake

    def wake(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        # The KV cache comes last, so that the trainer can give up its own weights at the end of the stream.
        self._take_memory("weights")
        self._vllm.apply_model(lambda model: load_weights(model, weights, shape=self._architecture))
        self._take_memory("kv_cache")
        if not self._vllm.reset_prefix_cache():
            raise RunError("vLLM could not reset its prefix cache, which was computed with the old weights")

    def submit(self, request: Request) -> None:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        sampling = request.sampling
        check_vllm_temperature(sampling.temperature)
        self._stop_strings = sampling.stop_strings  # the same for all requests that run together
        responses = [
            replace(each, token_ids=[*each.token_ids], log_probs=[*each.log_probs]) for each in request.beginnings
        ]
        self._groups[request.id] = responses
        streams = sampling.stop_strings or request.may_pause
        # A request for each response: with n > 1, vLLM would use the seeds s, s + 1, ... instead of ours.
        for index, (seed, response) in enumerate(zip(request.seeds, responses, strict=True)):
            if response.finished:
                continue
            begun = response.token_ids
            parameters = SamplingParams(
                # With its first seed, a response that goes on would draw its first numbers again.
                seed=random.Random(f"{seed}/{len(begun)}").getrandbits(63) if begun else seed,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k or 0,
                max_tokens=sampling.max_tokens - len(begun),
                stop_token_ids=sorted(sampling.stop_ids),
                ignore_eos=True,  # or the checkpoint's EOS ids are added to the stop ids
                logprobs=0,  # the sampled token's only
                flat_logprobs=True,  # not a dict and an object for every token
                detokenize=False,
                output_kind=RequestOutputKind.DELTA if streams else RequestOutputKind.FINAL_ONLY,
                skip_clone=True,
                routed_experts_prompt_start=len(request.prompt_ids) - 1,
            )
            self._vllm.add_request(f"{request.id}/{index}", tokens_input(request.prompt_ids + begun), parameters)

    def advance(self) -> dict[int, list[Response]]:
        finished = {}
        for _ in range(STEPS_PER_ADVANCE):
            if not self._groups:
                break
            for output in self._vllm.step():
                group_id, index = map(int, output.request_id.split("/"))
                group, (completion,) = self._groups[group_id], output.outputs
                response = group[index]
                response.token_ids.extend(completion.token_ids)
                response.log_probs.extend(completion.logprobs.logprobs)
                # Not vLLM's own stop strings, which need its tokenizer and may keep tokens from after the string.
                strings = self._stop_strings
                reached = bool(strings and strings.reached(response.token_ids, response.transcript.last_turn_start))
                if not output.finished and not reached:
                    continue
                if not output.finished:
                    self._vllm.abort_request([output.request_id])
                elif completion.finish_reason not in ("stop", "length"):
                    raise RunError(f"vLLM ended a response with the reason {completion.finish_reason!r}")
                truncated = completion.finish_reason == "length" and not reached
                group[index] = replace(response, truncated=truncated, finished=True)
                group[index] = with_experts(group[index], completion.routed_experts, self._expert_bytes)
                if all(each.finished for each in group):
                    finished[group_id] = self._groups.pop(group_id)
        return finished

    def pause(self) -> dict[int, list[Response]]:
        unfinished = dict(self._groups)
        self.abort(unfinished)
        return {
            id: [with_experts(each, None, self._expert_bytes) for each in group] for id, group in unfinished.items()
        }

    def abort(self, ids: Iterable[int]) -> None:
        names = [
            f"{group_id}/{index}"
            for group_id in ids
            for index, response in enumerate(self._groups.pop(group_id, []))
            if not response.finished
        ]
        self._vllm.abort_request(names)

    def sleep(self) -> None:
        # On a GPU vLLM schedules one step ahead. The first of these collects that step, and the second lets the
        # model runner forget the last requests, while the memory that they refer to is still there.
        self.abort(list(self._groups))
        self._vllm.step()
        self._vllm.step()
        self._vllm.sleep(level=2)

    def close(self) -> None:
        from vllm.distributed import destroy_model_parallel

        # vLLM unmaps its memory when it frees it, and for sleeping memory that is an error. If there is no room to
        # wake it, it is left for the end of the process.
        _empty_cache()
        if self._vllm.is_sleeping() and _free_bytes() >= self._awake_bytes:
            self._vllm.wake_up()
        if not self._vllm.is_sleeping():
            # Not the engine's own shutdown, which also destroys the trainer's default process group.
            self._vllm.model_executor.shutdown()
        destroy_model_parallel()

    def faults(self) -> list[str]:
        """For `doctor`, after training: what we rely on, and only a GPU can confirm."""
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
        return [fault for fault, present in found.items() if present]

    def _take_memory(self, part: str) -> None:
        _empty_cache()  # vLLM takes memory from the driver, which does not see what torch keeps for reuse
        try:
            self._vllm.wake_up([part])
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            raise torch.OutOfMemoryError(
                f"no room to wake vLLM's {part}: lower rollout.gpu_memory_utilization, or offload more of the trainer"
            ) from error


def with_experts(response: Response, routed: np.ndarray | None, token_bytes: int) -> Response:
    """vLLM reports [tokens, layers, experts per token] only on a GPU, and only for a request that it ends itself."""
    size = len(response.token_ids) * token_bytes
    known = response.experts if routed is None else (routed + 1).astype(np.uint8).tobytes()
    if routed is not None and len(known) != size:
        raise RunError(
            f"vLLM reported experts of the shape {routed.shape} for {len(response.token_ids)} tokens. "
            "Set rollout.router_replay=false to do without them"
        )
    return replace(response, experts=known.ljust(size, b"\0"))


def _empty_cache() -> None:
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0

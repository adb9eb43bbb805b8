"""Run by test_engine.py under torchrun, because vLLM patches torch and starts once in a process.

Usage: engine_cases.py MODEL_FOLDER TENSOR_PARALLEL RESULTS_FOLDER CASE...
"""

import json
import os
import random
import sys
import traceback
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from prime_megatron.errors import RunError, UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.rollout.engines.interface import Request, Sampling, StopStrings
from prime_megatron.rollout.engines.vllm import scheduling
from prime_megatron.rollout.engines.vllm.engine import STEPS_PER_ADVANCE, VllmEngine
from prime_megatron.rollout.engines.vllm.startup import gpu_options
from prime_megatron.settings.rollout import RolloutConfig
from prime_megatron.settings.vllm_options import check_vllm_options

PROMPT = [3 + 7 * index % 90 for index in range(70)]  # two whole blocks, so the prefix cache is in play
SAMPLING = Sampling(max_tokens=8, stop_ids=frozenset())
MAX_LENGTH = 192
HARMLESS_OPTIONS = Path(__file__).with_name("harmless_options.txt")
ON_GPU = torch.cuda.is_available()
BLOCK_TOKENS, CACHE_TOKENS = 16 if ON_GPU else 32, 1024  # fewer than eight whole sequences
TOLERANCE = 0.1 if ON_GPU else 1e-4  # bfloat16 there


class Cases:
    def __init__(self, folder, tensor_parallel):
        self.folder = folder
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.config = RolloutConfig(
            tensor_parallel=tensor_parallel,
            max_sequences=8,
            gpu_memory_utilization=0.2,
            vllm_options={"max_num_batched_tokens": 777, "num_gpu_blocks_override": CACHE_TOKENS // BLOCK_TOKENS + 1},
        )
        self.state_before = process_state()
        self.engine = self.start(self.config)
        self.state_after = process_state()
        self.requests = 0

    def start(self, config):
        dtype = torch.bfloat16 if ON_GPU else torch.float32
        architecture = Architecture.from_folder(self.folder)
        return VllmEngine(self.folder, architecture, config, dtype=dtype, max_length=MAX_LENGTH, seed=1)

    def weights(self):
        """All in one buffer, which the next tensor overwrites, as a trainer's bucket is."""
        buffer = torch.empty(max(p.numel() for p in self.model.parameters()), device="cuda" if ON_GPU else "cpu")
        for name, parameter in self.model.named_parameters():
            yield name, buffer[: parameter.numel()].view_as(parameter).copy_(parameter.detach())

    def submit(self, seeds=(1, 2), prompt=PROMPT, **sampling):
        self.requests += 1
        self.engine.submit(Request(self.requests, prompt, list(seeds), replace(SAMPLING, **sampling)))
        return self.requests

    def generate(self, **options):
        request = self.submit(**options)
        for _ in range(20):
            if finished := self.engine.advance():
                assert list(finished) == [request]
                return finished[request]
        raise AssertionError("the group never finished")

    @torch.no_grad()
    def logits(self, response):
        return self.model(torch.tensor([PROMPT + response.token_ids])).logits[0, len(PROMPT) - 1 : -1]

    def gap(self, response, temperature=1.0):
        log_probs = (self.logits(response) / temperature).log_softmax(-1)
        expected = log_probs[range(len(log_probs)), response.token_ids]
        assert len(response.log_probs) == len(expected)
        return (expected - torch.tensor(response.log_probs)).abs().mean().item()

    def resync(self, weights):
        self.engine.sleep()
        self.engine.wake(weights)

    def start_leaves_the_process_as_it_was(self):
        assert self.state_after == self.state_before

    def starts_without_the_checkpoints_weights(self):
        self.engine._vllm.wake_up()
        assert not self.gap(self.generate()[0]) < 0.1

    def log_probs_match_hugging_face_at_the_temperature(self):
        for temperature in (1.0, 0.5):
            for response in self.generate(temperature=temperature):
                assert self.gap(response, temperature) < TOLERANCE < self.gap(response, temperature / 2)

    def greedy_decoding_reports_log_probs_at_temperature_one(self):
        first, second = self.generate(temperature=0)
        assert first.token_ids == second.token_ids
        assert self.gap(first) < TOLERANCE
        assert ON_GPU or first.token_ids == self.logits(first).argmax(-1).tolist()

    def top_k_and_top_p_narrow_the_choice(self):
        for options in ({"top_k": 1}, {"top_p": 1e-4}):
            assert self.generate(**options)[0].token_ids == self.generate(temperature=0)[0].token_ids

    def a_response_depends_on_its_own_seed_only(self):
        first = [response.token_ids for response in self.generate(seeds=[5, 6, 2**63 - 1])]
        second = [response.token_ids for response in self.generate(seeds=[2**63 - 1, 9, 5])]
        assert (second[0], second[2]) == (first[2], first[0])
        assert len({tuple(ids) for ids in first + second}) == 4

    def any_stop_id_ends_a_response_and_stays_in_it(self):
        (free,) = self.generate(seeds=[3])
        assert free.truncated and len(free.token_ids) == 8
        stop = free.token_ids[3]
        end = free.token_ids.index(stop) + 1
        for max_tokens in (8, end):  # a stop token in the last place is no truncation
            (stopped,) = self.generate(seeds=[3], stop_ids=frozenset({102, stop}), max_tokens=max_tokens)
            assert stopped.token_ids == free.token_ids[:end] and not stopped.truncated

    def a_stop_string_ends_a_response_where_the_embedded_engine_would(self):
        def decode(ids):
            return "".join(f"<{token}>" for token in ids)

        (free,) = self.generate(seeds=[3])
        strings = StopStrings((decode(free.token_ids[2:4])[1:-1],), decode)
        end = next(end for end in range(1, 9) if strings.reached(free.token_ids[:end]))
        for max_tokens in (8, end):
            stopped, _ = self.generate(seeds=[3, 4], stop_strings=strings, max_tokens=max_tokens)
            assert stopped.token_ids == free.token_ids[:end] and not stopped.truncated and self.gap(stopped) < TOLERANCE
        assert not self.engine._vllm.has_unfinished_requests()

    def further_options_reach_vllm_or_are_refused(self):
        assert self.engine._vllm.vllm_config.scheduler_config.max_num_batched_tokens == 777
        for name, message in [("load_format", "relies on its own"), ("max_num_batched", "no such option")]:
            with pytest.raises(UserError, match=f"vllm_options.{name}: .*{message}"):
                self.start(RolloutConfig(vllm_options={name: 1}))

    def every_option_of_this_vllm_is_refused_or_known_to_be_harmless(self):
        from vllm import EngineArgs

        def is_accepted(name):
            try:
                check_vllm_options(RolloutConfig(vllm_options={name: {"any": 2}}))
            except UserError:
                return False
            return True

        accepted = {each.name for each in fields(EngineArgs) if is_accepted(each.name)}
        assert accepted == set(HARMLESS_OPTIONS.read_text().split())

    def aborts_free_the_cache_in_the_same_order_on_every_rank(self):
        """The order decides which blocks the prefix cache loses, and so what later batches hold."""
        groups = [self.submit(seeds=[n], prompt=[n + 3] * 40, max_tokens=STEPS_PER_ADVANCE + 8) for n in range(8)]
        self.engine.advance()
        manager = self.engine._running._scheduler.kv_cache_manager
        first_blocks = [manager.get_block_ids(id)[0][0] for id in self.engine._running._scheduler.requests]
        self.engine.abort(groups)
        free = [block.block_id for block in manager.block_pool.free_block_queue.get_all_free_blocks()]
        assert len(first_blocks) == 8 and [block for block in free if block in first_blocks] == first_blocks

    def responses_wait_for_room_in_the_cache_and_preemptions_are_counted(self):
        def run():
            self.engine.take_cache_use()
            groups = {self.submit(seeds=[n], prompt=[n + 3] * 70, max_tokens=120) for n in range(8)}
            assert self.engine.room() <= 0
            finished = {}
            while finished.keys() < groups:
                finished |= self.engine.advance()
            return [finished[id][0].token_ids for id in sorted(groups)], self.engine.take_cache_use()

        assert self.engine.room() > 0
        tokens, use = run()
        assert use.preemptions == 0 and use.peak_usage == 5 * MAX_LENGTH / CACHE_TOKENS
        assert use.steps >= 240 and 0.3 < use.usage_sum / use.steps < use.peak_usage
        with pytest.MonkeyPatch.context() as patch:
            for module in (scheduling, sys.modules[VllmEngine.__module__]):
                patch.setattr(module, "GROWTH_TOKENS", 1)
            patch.setattr(self.engine, "room", lambda: 0)
            crowded_tokens, crowded = run()
        assert crowded.preemptions >= 3 and crowded.peak_usage == 1
        assert ON_GPU or crowded_tokens == tokens

    def experts_are_kept_at_a_stop_string_and_across_a_pause(self):
        """On a CPU no kernel records them, so this adds them to the scheduler's outputs, as a GPU's would have them."""
        core = self.engine._vllm.engine_core
        get_output = core.get_output

        def with_routing():
            outputs = get_output()
            for output in outputs.outputs:
                output.routed_experts = np.array(output.new_token_ids, np.uint8).reshape(-1, 1, 1)
            return outputs

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(core, "get_output", with_routing)
            patch.setattr(self.engine, "_expert_bytes", 1)
            (whole,) = self.generate(seeds=[3])
            (stopped,) = self.generate(seeds=[3], stop_strings=StopStrings(("xxx",), lambda ids: "x" * len(ids)))
            request = Request(0, PROMPT, [1], replace(SAMPLING, max_tokens=STEPS_PER_ADVANCE + 8), may_pause=True)
            self.engine.submit(request)
            self.engine.advance()
            (paused,) = self.engine.pause()[0]
            self.engine.submit(replace(request, begun=[paused]))
            (resumed,) = self.engine.advance()[0]
        assert len(stopped.token_ids) == 3 and len(paused.token_ids) < len(resumed.token_ids)
        for response in (whole, stopped, paused, resumed):
            assert list(response.experts) == [token + 1 for token in response.token_ids]

    def the_checkpoints_generation_config_is_ignored(self):
        responses = self.generate(seeds=range(8), temperature=2.0, max_tokens=MAX_LENGTH - len(PROMPT))
        assert any(0 in response.token_ids[:-1] for response in responses)  # its EOS
        assert {len(response.token_ids) for response in responses} == {MAX_LENGTH - len(PROMPT)}

    def advance_is_bounded_and_aborted_groups_never_return(self):
        long = {"max_tokens": STEPS_PER_ADVANCE + 8}
        short, running, kept = self.submit(), self.submit(**long), self.submit(**long)
        waiting = self.submit(seeds=range(9), **long)  # more than max_sequences
        assert list(self.engine.advance()) == [short]
        self.engine.abort([short, running, waiting])
        assert list(self.engine.advance()) == [kept]
        assert self.engine.advance() == {}
        assert not self.engine._vllm.has_unfinished_requests()

    def a_paused_group_goes_on_where_it_was(self):
        sampling = replace(SAMPLING, max_tokens=STEPS_PER_ADVANCE + 8)
        request = Request(0, PROMPT, list(range(9)), sampling, may_pause=True)  # one more than max_sequences
        self.engine.submit(request)
        assert self.engine.advance() == {}
        (begun,) = self.engine.pause().values()
        assert not self.engine._vllm.has_unfinished_requests() and not any(each.finished for each in begun)
        assert len(begun[0].token_ids) > 8 and not begun[-1].token_ids
        begun[1] = replace(begun[1], finished=True)
        self.resync(self.weights())
        self.engine.submit(replace(request, begun=begun))
        responses = next(filter(None, (self.engine.advance() for _ in range(20))))[0]
        assert responses.pop(1) == begun.pop(1)
        for response, before in zip(responses, begun, strict=True):
            assert response.token_ids[: len(before.token_ids)] == before.token_ids and self.gap(response) < TOLERANCE
            assert response.truncated and len(response.token_ids) == sampling.max_tokens

    def new_weights_replace_the_old_and_the_prefix_cache(self):
        before = self.generate()[0]
        self.submit(max_tokens=100)
        self.engine.advance()
        self.engine.abort([self.requests])
        generator = torch.Generator().manual_seed(1)
        for parameter in self.model.parameters():
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
        assert self.gap(before) > 0.1
        self.engine.wake(self.weights())  # without sleeping, as on rollout ranks
        assert self.gap(self.generate()[0]) < TOLERANCE
        self.engine.sleep()
        if not ON_GPU:  # where sleep keeps the weights
            self.engine._vllm.apply_model(lambda model: [p.data.fill_(torch.nan) for p in model.parameters()])
        self.engine.wake(self.weights())
        assert self.gap(self.generate()[0]) < TOLERANCE

    def a_missing_or_unknown_tensor_is_an_error(self):
        lost = "model.layers.1.self_attn.k_proj.weight"  # part of a fused parameter
        with pytest.raises(RunError, match=f"left 1 of .*{lost}"):
            self.resync(item for item in self.weights() if item[0] != lost)
        self.engine._vllm.wake_up()
        with pytest.raises(RunError, match=r"sent model\.norm\.bias"):
            self.resync(iter([("model.norm.bias", torch.zeros(1))]))
        self.engine._vllm.wake_up()

    def the_ranks_of_a_replica_agree_and_one_leads(self):
        size = self.config.tensor_parallel
        seen = [None] * dist.get_world_size()
        responses = self.generate(seeds=[self.engine.replica])
        dist.all_gather_object(seen, (self.engine.replica, self.engine.leads, responses))
        assert self.engine.replicas == len(seen) // size
        for rank, (replica, leads, responses) in enumerate(seen):
            assert (replica, leads, responses) == (rank // size, rank % size == 0, seen[replica * size][2])

    def impossible_settings_are_refused(self):
        with pytest.raises(UserError, match=r"temperatures up to 2, not 2\.5"):
            self.submit(temperature=2.5)
        with pytest.raises(UserError, match=r"rollout\.tensor_parallel=3 .* These work: \[1"):
            self.start(RolloutConfig(tensor_parallel=3))
        if not ON_GPU:
            with pytest.raises(UserError, match="fp8 needs a GPU"):
                self.start(RolloutConfig(kv_cache_dtype="fp8"))

    def the_gpu_options_turn_fusion_off_and_give_every_batch_a_graph(self):
        """vLLM's own resolution of them. On a CPU it turns graphs off first, which this undoes."""
        from vllm import EngineArgs
        from vllm.config import CompilationConfig, CUDAGraphMode

        for sequences in (5, 300, 512, 513, 1000):
            asked = RolloutConfig(max_sequences=sequences)
            options = gpu_options(asked) | {"enable_sleep_mode": False}
            arguments = EngineArgs(
                str(self.folder),
                max_num_seqs=sequences,
                max_num_batched_tokens=8192,
                skip_tokenizer_init=True,
                **options,
            )
            config = arguments.create_engine_config()
            assert config.kernel_config.enable_flashinfer_autotune is False
            assert arguments.compilation_config.pass_config.fuse_allreduce_rms is False  # None would be on, on Hopper
            config.compilation_config = CompilationConfig(**gpu_options(asked)["compilation_config"])
            config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
            config.model_config.enforce_eager = False
            config._set_cudagraph_sizes()
            assert config.compilation_config.cudagraph_capture_sizes[-1] >= sequences

    def sleep_gives_the_gpus_memory_back(self):
        awake, total = torch.cuda.mem_get_info()
        self.engine.sleep()
        assert torch.cuda.mem_get_info()[0] - awake > 0.1 * total
        self.engine.wake(self.weights())
        assert self.gap(self.generate()[0]) < TOLERANCE


def process_state():
    variables = [os.environ.get(name) for name in ("LOCAL_WORLD_SIZE", "LD_PRELOAD")]
    return variables, random.getstate(), torch.get_rng_state().tolist()


def main(folder, tensor_parallel, results_folder, *names):
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if ON_GPU else "gloo")
    cases = Cases(Path(folder), int(tensor_parallel))
    failures = {}
    for name in names:
        if not name.startswith("start"):
            cases.engine.wake(cases.weights())
        try:
            getattr(cases, name)()
            failures[name] = None
        except (Exception, pytest.fail.Exception):  # noqa: BLE001  # reported by the case's own test
            failures[name] = traceback.format_exc()
        if not cases.engine._vllm.is_sleeping():
            cases.engine.sleep()
    cases.engine.close()
    assert not cases.engine._vllm.is_sleeping()
    dist.barrier()  # the trainer's group outlives the engine
    Path(results_folder, f"rank{dist.get_rank()}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

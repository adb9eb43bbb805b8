"""The engine alone, against Hugging Face. The cases are in engine_cases.py."""

import json
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from tests.tiny import save_tiny

pytestmark = pytest.mark.vllm

CASES = [
    "start_leaves_the_process_as_it_was",
    "starts_without_the_checkpoints_weights",
    "log_probs_match_hugging_face_at_the_temperature",
    "greedy_decoding_reports_log_probs_at_temperature_one",
    "top_k_and_top_p_narrow_the_choice",
    "a_response_depends_on_its_own_seed_only",
    "any_stop_id_ends_a_response_and_stays_in_it",
    "a_stop_string_ends_a_response_where_the_embedded_engine_would",
    "further_options_reach_vllm_or_are_refused",
    "every_option_of_this_vllm_is_refused_or_known_to_be_harmless",
    "aborts_free_the_cache_in_the_same_order_on_every_rank",
    "responses_wait_for_room_in_the_cache_and_preemptions_are_counted",
    "experts_are_kept_at_a_stop_string_and_across_a_pause",
    "the_checkpoints_generation_config_is_ignored",
    "advance_is_bounded_and_aborted_groups_never_return",
    "a_paused_group_goes_on_where_it_was",
    "new_weights_replace_the_old_and_the_prefix_cache",
    "a_missing_or_unknown_tensor_is_an_error",
    "the_ranks_of_a_replica_agree_and_one_leads",
    "impossible_settings_are_refused",
    "the_gpu_options_turn_fusion_off_and_give_every_batch_a_graph",
]
# Ranks, and the model. Qwen3's small checkpoints are tied and store the head all the same.
LAYOUTS = {
    "qwen3-tied": (1, {"family": "qwen3", "tie_word_embeddings": True}),
    "qwen2-tp2-one-kv-head": (2, {"family": "qwen2", "num_key_value_heads": 1}),
}


def run_cases(folder, ranks, model, cases):
    save_tiny(folder, hidden_size=128, head_dim=32, **model)
    tensors = load_file(folder / "model.safetensors")
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    defaults = {"eos_token_id": 0, "do_sample": True, "top_k": 2, "repetition_penalty": 2.0, "max_new_tokens": 3}
    (folder / "generation_config.json").write_text(json.dumps(defaults))

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", "-m", "tests.vllm.engine_cases", folder, str(ranks), folder]
    done = subprocess.run(["timeout", "600", *command, *cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module", params=LAYOUTS)
def failures(request, tmp_path_factory):
    import torch

    ranks, model = LAYOUTS[request.param]
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs, or none")
    return run_cases(tmp_path_factory.mktemp("engine"), ranks, model, CASES)


@pytest.mark.parametrize("case", CASES)
def test_engine(failures, case):
    for rank in failures:
        assert rank[case] is None, rank[case]


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_sleep_gives_the_gpus_memory_back(tmp_path, monkeypatch, allocator):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", allocator)
    case = "sleep_gives_the_gpus_memory_back"
    assert run_cases(tmp_path, 1, {}, [case]) == [{case: None}]

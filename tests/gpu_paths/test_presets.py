"""The cluster presets with a tiny model, in their own layouts and with their own layers and offloading."""

import pytest

from prime_megatron.config import load_config
from tests.gpu_paths.toy import QUICK, WITHOUT_TRITON, assert_same_within_rounding
from tests.presets import make_inputs, smaller

pytestmark = pytest.mark.gpu_paths

PRESETS = ["prime_7b", "prime_7b_lora", "pure_7b", "dapo_32b", "dapo_30b_a3b", "prime_qwen3_5_4b"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return make_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("name", PRESETS)
def test_trains_resumes_and_agrees_with_the_cpu(machine, inputs, tmp_path, name):
    config = load_config(name)
    # The fewest ranks that hold the layout, and two replicas where they are cheap.
    ranks = config.parallel.least_ranks * (2 if config.parallel.least_ranks == 2 else 1)
    words = ["train", name, *smaller(name, inputs, prompts=3, length=12), *WITHOUT_TRITON, "data.val_files=[]"]
    words += ["rollout.kv_cache_dtype=auto"]  # vLLM needs a real GPU, and the embedded engine has no FP8 cache
    words += ["rollout.max_staleness=0"]  # with staleness, which responses a step takes depends on the ranks
    words += [f"data.train_files=[{inputs}/gsm8k.jsonl]"]

    machine("te").run(tmp_path, *words, "run.dir=gpu", "run.total_steps=2", ranks=ranks, patches=QUICK)
    done = machine("te").run(tmp_path, *words, "run.dir=gpu", ranks=ranks, patches=QUICK)
    assert "from the checkpoint of step 2" in done.text
    assert f"layers {'local' if config.lora.rank else 'transformer_engine'}" in done.text

    alone = ["parallel={tensor: 1, pipeline: 1, expert: 1}", "run.dir=cpu"]
    machine("cpu").run(tmp_path, *words, *alone, patches=QUICK)
    assert_same_within_rounding(tmp_path / "gpu", tmp_path / "cpu")


def print_attention(_):
    from types import SimpleNamespace

    import torch

    from prime_megatron.backend import startup
    from prime_megatron.models.architecture import Architecture
    from prime_megatron.plan.shapes import SHAPES

    startup.check_spec = lambda *_: None  # it builds models, which the whole runs above cover
    for name in PRESETS:
        config = load_config(name)
        sizes = {"tp": config.parallel.tensor, "pp": config.parallel.pipeline}
        groups = SimpleNamespace(**{key: SimpleNamespace(size=size.__int__) for key, size in sizes.items()})
        runtime = SimpleNamespace(
            kernels=SimpleNamespace(layers="transformer_engine"),
            mesh=SimpleNamespace(groups=groups, device=torch.device("cuda")),
            dtype=torch.bfloat16,
            recompute_activations=config.model.recompute_activations,
        )
        shape = Architecture.from_config(SHAPES[config.model.path])
        print(*startup.check_attention(runtime, shape, config.max_length, config.actor.max_tokens_per_micro_batch))


def test_transformer_engine_has_a_fused_attention_for_each_at_full_size(machine, tmp_path):
    entry = "tests.gpu_paths.test_presets:print_attention"
    assert machine("te").run(tmp_path, entry=entry).text.count("attention: cuDNN.") == len(PRESETS)
    mistake = ["plant", "backend.te_attention:_backend", "num_tokens_q=tokens,", ""]
    assert "needs 156.0 GiB" in machine("te").run(tmp_path, entry=entry, patches=[mistake], fails=True).text

"""The parts of `make gpu-check` that train, at toy size on the pretend device."""

import re

import pytest

pytestmark = pytest.mark.gpu_paths

ENTRY = "tests.gpu_paths.test_gpu_check:part_on_the_pretend_device"


def part_on_the_pretend_device(arguments):
    """It has no random generator and no allocator of its own."""
    import torch

    from benchmarks import gpu, gpu_parts, gpu_steps
    from tests.gpu_paths.toy import WITHOUT_TRITON

    write = gpu.write_random_model
    gpu.write_random_model = gpu_steps.write_random_model = lambda folder, config, device: write(folder, config)
    gpu_steps._PRIME += tuple(WITHOUT_TRITON)
    torch.cuda.reset_peak_memory_stats = torch.cuda.max_memory_allocated = lambda: 0
    return gpu_parts.main(arguments)


def run_part(machine, folder, part, *patches, fails=False):
    return machine("te").run(folder, part, "--tiny", entry=ENTRY, patches=["no_startup_checks", *patches], fails=fails)


def results(output, figures):
    return [line for line in output.splitlines() if re.search(figures, line)]


@pytest.mark.parametrize(
    ("part", "layers"), [*((part, "transformer_engine") for part in ("prime", "experts", "qwen3.5")), ("lora", "local")]
)
def test_a_step_is_checked_and_timed(machine, tmp_path, part, layers):
    from benchmarks.gpu_check import PARTS

    setting, speed, phases, gaps = results(run_part(machine, tmp_path, part).output, PARTS[part].figures)
    assert f"layers {layers}" in setting and re.search(r"response tokens/s, MFU +[\d.]+%", speed)
    assert "reward_update" in phases and "log-prob gap" in gaps


def test_a_reward_model_that_differs_from_its_reference_fails_the_step(machine, tmp_path):
    target = "credit.implicit:Implicit.log_ratios"
    mistake = ["plant", target, "- batch.ref_log_probs", "- batch.ref_log_probs * 1.001"]
    assert "equal models differ" in run_part(machine, tmp_path, "prime", mistake, fails=True).output


def test_the_card_is_named_and_the_benchmark_runs(machine, tmp_path):
    from benchmarks.gpu_check import MACHINE, PARTS

    card, versions = results(run_part(machine, tmp_path, "machine").output, MACHINE.figures)
    assert "pretend H100, 79 GiB" in card and "megatron-core 0.19" in versions
    assert len(results(run_part(machine, tmp_path, "benchmark").output, PARTS["benchmark"].figures)) == 8

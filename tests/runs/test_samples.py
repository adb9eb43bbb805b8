import pytest

from prime_megatron.errors import RunError
from prime_megatron.runs.samples import SampledResponse, read_samples, sample_files, save_samples
from tests.runs.folders import small_group


def test_groups_are_read_back_in_order_of_step(tmp_path):
    for step in (1_000_000, 999_999):
        save_samples(tmp_path, step, [small_group()])
    (tmp_path / "samples" / "step_notes.jsonl").touch()
    files = sample_files(tmp_path)
    assert list(files) == [999_999, 1_000_000]
    [group] = read_samples(files[999_999])
    assert group["prompt"] == "How many?"
    assert group["responses"][1]["process_rewards"] == [-0.25, 0.125, None]


def test_values_must_line_up_with_tokens():
    with pytest.raises(ValueError, match="2 tokens has 3"):
        SampledResponse(["a", "b"], 0.0, 0.0, False, [0.0, 0.0, 0.0])


def test_a_failed_write_names_the_file(tmp_path):
    (tmp_path / "samples").touch()
    with pytest.raises(RunError, match=r"step_000007\.jsonl"):
        save_samples(tmp_path, 7, [small_group()])

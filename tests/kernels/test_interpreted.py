"""Our Triton kernels and TransformerEngine's cross-entropy, run on the CPU by Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from prime_megatron.errors import RunError
from prime_megatron.kernels import sizes
from prime_megatron.kernels.choice import Kernels
from prime_megatron.kernels.selfcheck import DeltaHeads, check_kernels
from tests.kernels import cases, fla_interpreted, transformer_engine_sources

pytestmark = pytest.mark.kernels
FUSED_HEADS = ["triton", "transformer_engine"]


@pytest.fixture(autouse=True, scope="module")
def interpreter():
    assert "triton" not in sys.modules, "Triton reads TRITON_INTERPRET when it is imported: run these tests alone"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        transformer_engine_sources.mount()
        yield


@cases.DTYPES
@cases.ENTROPY_MODES
@pytest.mark.parametrize("backend", FUSED_HEADS)
def test_log_probs(backend, entropy, dtype, monkeypatch):
    monkeypatch.setitem(sizes.PANEL_ENTRIES, "cpu", 6 * 2304)  # a panel of two blocks, and a short one
    monkeypatch.setattr("prime_megatron.kernels.transformer_engine.log_probs._CHUNK_ENTRIES", 4 * 2560)
    cases.check_log_probs(backend, entropy, dtype=dtype, vocab=2501, padded=2560)


def one_rank(rank, store):
    transformer_engine_sources.mount()
    cases.check_tensor_parallel(rank, store, FUSED_HEADS)


def test_log_probs_over_two_ranks(tmp_path):
    torch.multiprocessing.spawn(one_rank, args=(tmp_path / "store",), nprocs=2)


@cases.DTYPES
@pytest.mark.parametrize("check", [*cases.ELEMENTWISE, cases.check_step_scores])
def test_kernel(check, dtype):
    check("triton", dtype=dtype)


@pytest.mark.parametrize("head", FUSED_HEADS)
def test_the_start_up_check_passes(head):
    kernels = Kernels(log_probs=head, step_weights="triton", elementwise="triton")
    assert len(check_kernels(kernels, torch.device("cpu"), torch.float32)) == 3


@pytest.fixture(scope="module")
def fla(interpreter):
    fla_interpreted.install()


@pytest.mark.parametrize("pack", cases.DELTA_PACKS)
def test_flash_linear_attention_equals_each_sequence_token_by_token(fla, pack):
    cases.check_convolution("fla", *cases.DELTA_PACKS[pack])
    cases.check_delta_rule("fla", *cases.DELTA_PACKS[pack], key_heads=1)


def test_flash_linear_attention_passes_the_start_up_check_unless_a_state_leaks(fla, monkeypatch):
    arguments = Kernels(delta_rule="fla"), torch.device("cpu"), torch.bfloat16, DeltaHeads(1, 1, 16, 16)
    assert len(check_kernels(*arguments)) == 1
    backend = sys.modules["prime_megatron.kernels.fla.delta_rule"]
    scan = backend.scan

    def leaking(q, k, v, log_decay, beta, sequences, initial, with_final):
        if initial is None and not with_final:
            sequences = sequences.build([len(q)], [(0, 0)], q.device)
        return scan(q, k, v, log_decay, beta, sequences, initial, with_final)

    monkeypatch.setattr(backend, "scan", leaking)
    with pytest.raises(RunError, match=r"differs from its torch reference .* Set kernels.delta_rule=torch"):
        check_kernels(*arguments)


def test_every_kernel_compiles_for_hopper_without_spills(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile_for_hopper"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reports = result.stdout.splitlines()
    assert len({report.split()[0] for report in reports}) == 6
    assert [report for report in reports if ", 0 bytes spill stores, 0 bytes spill loads" not in report] == []

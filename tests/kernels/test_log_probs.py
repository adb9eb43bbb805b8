import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from prime_megatron.kernels import log_probs, sizes
from tests.kernels import cases

BACKENDS = pytest.mark.parametrize("backend", ["torch", "cpu"])


def head(hidden, weight, targets, backend, **options):
    defaults = {"vocab_size": len(weight), "temperature": 1.0, "group": None, "entropy": "value"}
    return log_probs.token_log_probs(hidden, weight, targets, backend=backend, **defaults | options)


@pytest.fixture
def small_panels(monkeypatch):
    """Panels 256 wide, of which only the first few are kept, in strips of 4 rows."""
    monkeypatch.setitem(sizes.PANEL_ENTRIES, "cpu", 1)
    monkeypatch.setattr(sizes, "KEPT_LOGIT_BYTES", 20_000)
    monkeypatch.setattr("prime_megatron.kernels.cpu.softmax._STRIP_ENTRIES_PER_THREAD", 1024 // torch.get_num_threads())


@BACKENDS
@cases.DTYPES
@cases.ENTROPY_MODES
def test_values_and_gradients_equal_log_softmax(backend, entropy, dtype, small_panels):
    cases.check_log_probs(backend, entropy, dtype=dtype, vocab=9001, padded=9600)


@BACKENDS
def test_no_tokens_give_zero_gradients(backend):
    cases.check_no_tokens(backend)


def test_two_ranks_equal_one(tmp_path):
    torch.multiprocessing.spawn(cases.check_tensor_parallel, args=(tmp_path / "store", ["torch", "cpu"]), nprocs=2)


@BACKENDS
def test_temperature_divides_the_logits(backend):
    values, _ = head(torch.ones(1, 1), torch.tensor([[2.0], [0.0]]), torch.tensor([0]), backend, temperature=0.5)
    assert values.item() == pytest.approx(-0.01815, abs=1e-5)


@BACKENDS
def test_huge_logits_stay_finite(backend):
    def both(hidden, weight):
        return torch.stack(head(hidden, weight, torch.tensor([0, 1]), backend, temperature=0.01, entropy="gradient"))

    values, *gradients = cases.with_gradients(both, torch.ones(2, 1), torch.tensor([[300.0], [-300.0], [0.0]]))
    torch.testing.assert_close(values, torch.tensor([[0.0, -60_000.0], [0.0, 0.0]]), atol=1e-2, rtol=1e-6)
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("target", [-1, 10])
def test_a_target_outside_the_vocabulary_is_refused(target):
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        head(torch.ones(1, 4), torch.ones(16, 4), torch.tensor([target]), "torch", vocab_size=10)


def test_a_second_backward_pass_gives_the_same_gradients():
    hidden = cases.normal(5, 8).requires_grad_()
    loss = head(hidden, cases.normal(40, 8), torch.arange(5), "cpu")[0].sum()
    assert torch.equal(*(torch.autograd.grad(loss, hidden, retain_graph=True)[0] for _ in range(2)))


@BACKENDS
def test_thousands_of_equal_terms_add_up_in_bf16(backend):
    weight = torch.zeros(512, 8, dtype=torch.bfloat16, requires_grad=True)
    head(torch.ones(8192, 8, dtype=torch.bfloat16), weight, torch.zeros(8192).long(), backend)[0].sum().backward()
    assert weight.grad[:2, 0].tolist() == pytest.approx([8192 - 16, -16], rel=2**-8)


class PeakMemory(TorchDispatchMode):
    """The most bytes held at once by tensors made under it."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            self.alive[StorageWeakRef(storage)] = storage.nbytes()
        self.alive = {storage: size for storage, size in self.alive.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@BACKENDS
def test_peak_memory_follows_the_panel_size(backend, monkeypatch):
    def peak(vocab, panel_entries):
        monkeypatch.setitem(sizes.PANEL_ENTRIES, "cpu", panel_entries)
        monkeypatch.setattr(sizes, "KEPT_LOGIT_BYTES", 4 * panel_entries)
        hidden, weight = cases.normal(512, 2).requires_grad_(), cases.normal(vocab, 2).requires_grad_()
        with PeakMemory() as memory:
            head(hidden, weight, torch.arange(512), backend)[0].sum().backward()
        return memory.peak

    small = peak(4096, 1 << 17)
    assert peak(16384, 1 << 17) < 1.2 * small < 512 * 16384 * 4 / 6
    assert peak(4096, 1 << 19) > 2 * small

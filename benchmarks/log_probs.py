"""Time and peak memory of log-probs with their backward pass, for each backend that runs here.

python -m benchmarks.log_probs                 # the memory target: under 1 GiB above inputs and gradients
python -m benchmarks.log_probs --tokens 16384 --hidden 1024 --unchunked     # a Qwen3-0.6B head, on a GPU
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from prime_megatron.errors import UserError
from prime_megatron.kernels.choice import choose_kernels
from prime_megatron.kernels.log_probs import token_log_probs
from prime_megatron.settings.kernels import KernelsConfig

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def peak_bytes() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(backend: str, args: argparse.Namespace) -> tuple[float, int]:
    """Median seconds, and peak bytes above inputs and gradients. Needs a fresh process: a peak never comes down."""
    like = {"device": DEVICE, "dtype": getattr(torch, args.dtype)}
    hidden = torch.randn(args.tokens, args.hidden, **like).requires_grad_()
    weight = torch.randn(args.vocab, args.hidden, **like).mul_(args.hidden**-0.5).requires_grad_()
    targets = torch.randint(args.vocab, (args.tokens,), device=DEVICE)
    floor = peak_bytes() + hidden.nbytes + weight.nbytes
    seconds = []
    for _ in range(args.repeats):
        start = time.perf_counter()
        if backend == "unchunked":
            log_probs = -torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")
        else:
            log_probs, _ = token_log_probs(
                hidden,
                weight,
                targets,
                vocab_size=args.vocab,
                temperature=1.0,
                group=None,
                backend=backend,
                entropy="value",
            )
        log_probs.mean().backward()
        weight.grad[0, 0].item()  # waits for the GPU
        seconds.append(time.perf_counter() - start)
        hidden.grad = weight.grad = None
    return statistics.median(seconds), peak_bytes() - floor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--vocab", type=int, default=151936)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--repeats", type=int, default=7 if DEVICE.type == "cuda" else 1)
    parser.add_argument("--backends", nargs="+", default=["triton", "transformer_engine", "cpu", "torch"])
    parser.add_argument("--unchunked", action="store_true", help="also torch's cross-entropy on all the logits at once")
    args = parser.parse_args()
    where = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{args.tokens:,} tokens x {args.vocab:,} entries, hidden size {args.hidden}, {args.dtype}, on {where}")
    for backend in args.backends + ["unchunked"] * args.unchunked:
        try:
            if backend != "unchunked":
                choose_kernels(KernelsConfig(log_probs=backend), DEVICE, getattr(torch, args.dtype))
        except UserError:
            print(f"{backend:20} not available here")
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, extra = process.submit(measure, backend, args).result()
        print(
            f"{backend:20} {seconds * 1e3:10,.1f} ms {extra / 2**20:10,.0f} MiB above inputs and gradients", flush=True
        )


if __name__ == "__main__":
    main()

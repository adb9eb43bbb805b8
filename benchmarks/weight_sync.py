"""Counts the bytes that a weight sync sends into each node, on a small model in a large model's layout.

Run `python -m benchmarks.weight_sync [--ranks 16] [--per-node 8] [--tensor 8] [--pipeline 2]`. The ranks are real, and
all on this machine: a node is a run of consecutive ones.
"""

import argparse
import json
import os
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from tests.ranks import on_ranks


def count_traffic(folder: str, per_node: str, tensor: str, pipeline: str) -> None:
    """On every rank. A piece counts once for each rank that receives it from another node."""
    import torch
    import torch.distributed as dist
    from safetensors.torch import load_file

    from prime_megatron.backend.gpt import Runtime
    from prime_megatron.backend.model import Model
    from prime_megatron.backend.startup import create_mesh
    from prime_megatron.distributed.world import gather
    from prime_megatron.kernels.choice import Kernels
    from prime_megatron.settings.parallel import ParallelConfig

    os.environ["LOCAL_WORLD_SIZE"] = per_node
    mesh = create_mesh(ParallelConfig(tensor=int(tensor), pipeline=int(pipeline)))
    model = Model(Path(folder, "model"), Runtime(mesh, torch.bfloat16, Kernels()), trainable=False)
    node, counts, broadcast, all_gather = mesh.rank // int(per_node), Counter(), dist.broadcast, dist.all_gather

    def count(piece: torch.Tensor, sources: list[int]) -> None:
        counts.update(calls=1, bytes=piece.nbytes * sum(source // int(per_node) != node for source in sources))

    def counted_broadcast(piece: torch.Tensor, group: dist.ProcessGroup, group_src: int) -> None:
        count(piece, [dist.get_global_rank(group, group_src)])
        broadcast(piece, group=group, group_src=group_src)

    def counted_all_gather(pieces: list[torch.Tensor], piece: torch.Tensor, group: dist.ProcessGroup) -> None:
        count(piece, dist.get_process_group_ranks(group))
        all_gather(pieces, piece, group)

    with patch.multiple(dist, broadcast=counted_broadcast, all_gather=counted_all_gather):
        gathered = {name: whole.clone() for name, whole in model.tensors()}
    torch.testing.assert_close(gathered, load_file(Path(folder, "model/model.safetensors")), rtol=0, atol=0)
    into_nodes = sum((Counter(each) for each in gather({node: counts["bytes"]})), Counter())
    if mesh.rank == 0:
        share = max(into_nodes.values(), default=0) / sum(whole.nbytes for whole in gathered.values())
        Path(folder, "result.json").write_text(
            json.dumps({"share": share, "calls": counts["calls"], "tensors": len(gathered)})
        )


def measure(ranks: int, per_node: int, tensor: int, pipeline: int) -> dict[str, float]:
    """`share` is the most bytes into a node, over the model's. As in a 32B model, the vocabulary outweighs a layer."""
    from prime_megatron.testing.random_model import model_config, write_random_model

    shape = model_config("qwen2", layers=8, hidden=128, mlp=512, heads=8, kv_heads=8, head_size=16, vocabulary=3001)
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder, "model"), shape | {"tie_word_embeddings": False})
        on_ranks(ranks, count_traffic, folder, per_node, tensor, pipeline, timeout=900)
        return json.loads(Path(folder, "result.json").read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"--ranks": 16, "--per-node": 8, "--tensor": 8, "--pipeline": 2}.items():
        parser.add_argument(name, type=int, default=default)
    print(
        "{share:.3f} × the weights into a node; {calls} collectives for {tensors} tensors".format(
            **measure(**vars(parser.parse_args()))
        )
    )

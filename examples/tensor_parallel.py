"""Splits a language model's layers across ranks, and grafts each rank's shards.

    torchrun --standalone --nproc-per-node 3 examples/tensor_parallel.py

The ranks must divide the model's heads of keys, of which SmolLM2-135M has three. Each takes a GPU
if there are enough, and the CPU otherwise.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer

import opgraft

BY_OUTPUTS = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
BY_INPUTS = ("self_attn.o", "mlp.down")


def shard(model, mesh) -> None:
    """Each of a layer's two blocks then ends in one all-reduce."""
    if (heads := model.config.num_key_value_heads) % mesh.size():
        raise ValueError(f"{mesh.size()} ranks cannot share {heads} heads of keys")
    plan = {f"{name}_proj": ColwiseParallel() for name in BY_OUTPUTS}
    plan |= {f"{name}_proj": RowwiseParallel() for name in BY_INPUTS}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)


def main(name: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    mesh = init_device_mesh(device, (ranks,))  # It also picks this rank's GPU.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    shard(model, mesh)

    mode = "reduce-overhead" if device == "cuda" else None
    fast = torch.compile(model, backend="opgraft", mode=mode)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer("The capital of France is", return_tensors="pt").input_ids.to(device)
    with torch.no_grad():
        best = fast(ids, use_cache=False).logits[0, -1].argmax()

    if mesh.get_rank() == 0:
        print(opgraft.reports()[-1])
        print(f"\n{tokenizer.decode(ids[0])} [{tokenizer.decode(best)}]")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

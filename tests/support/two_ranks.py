"""What each of two gloo processes does. It writes what it saw into the folder that it is given."""

import json
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from both_hosts import without_codegen
from tensor_parallel import shard
from torch._inductor.utils import run_and_get_code
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from zoo import ZOO

import opgraft


def llama(mesh):
    entry = ZOO["llama"]
    wrapped = entry.build(torch.bfloat16)
    shard(wrapped.model, mesh)
    with without_codegen():
        report = opgraft.testing.assert_equivalent(wrapped, *entry.inputs(3, torch.bfloat16))
    layer = [site for site in report.sites if ".layers.1." in site.location]
    linears = {s.location.split()[0].split(".")[-1]: s for s in layer if s.pattern == "linear"}
    return {
        "fused": report.fused,
        "linears": {name: [site.problem, site.launch] for name, site in linears.items()},
    }


class Block(torch.nn.Module):
    """Its 33 inner channels give the ranks 17 and 16."""

    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(64, 33), torch.nn.Linear(33, 64)

    def forward(self, x):
        return x + F.gelu(self.down(self.up(x).relu()))


def uneven_shards(mesh):
    block, x = Block(), torch.randn(2, 64)
    whole = block(x)
    plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    parallelize_module(block, mesh, plan)
    options = {"policy": "always", "strict": True}
    fast = torch.compile(block, backend="opgraft", options=options, fullgraph=True)
    result, (code,) = run_and_get_code(fast, x)
    torch.testing.assert_close(result, whole)
    return {
        "sites": [
            [site.problem, site.launch] for site in opgraft.reports()[-1].sites if site.fused
        ],
        "calls": re.findall(
            r"= extern_kernels\.opgraft\['(\w+)|^ +torch\.ops\._c10d_functional\.(all_reduce)",
            code,
            re.M,
        ),
    }


def around_a_collective(mesh):
    def layers(x, first, second):
        reduced = collectives.all_reduce(F.linear(x, first), "sum", mesh)
        return reduced.relu(), F.linear(x, second)

    with without_codegen():
        report = opgraft.testing.assert_equivalent(layers, *torch.randn(3, 32, 32))
    return [site.launch for site in report.sites if site.fused]


if __name__ == "__main__":
    mesh, seen = init_device_mesh("cpu", (2,)), {}
    for case in (llama, uneven_shards, around_a_collective):
        torch.manual_seed(0)
        with torch.no_grad():
            seen[case.__name__] = case(mesh)
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()

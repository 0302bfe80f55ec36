"""Mixtures of experts: transformers' families made small, and its ways to run experts, in short."""

import torch
import torch.nn.functional as F
from both_hosts import Model
from zoo import GQA, LATENT_ATTENTION, SHARED_EXPERTS, decoder

IMPLEMENTATIONS = ("grouped_mm", "batched_mm")
_EIGHT = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=48)
_SHARED = SHARED_EXPERTS | dict(first_k_dense_replace=0, n_group=4, topk_group=2)
_FULL = dict(layer_types=["full_attention"])
FAMILIES = {
    "Mixtral": dict(num_local_experts=8),
    "Qwen3Moe": _EIGHT | dict(norm_topk_prob=True),
    "Olmoe": _EIGHT | dict(num_key_value_heads=4),
    "Qwen2Moe": _EIGHT | dict(shared_expert_intermediate_size=64),
    "GraniteMoe": dict(num_local_experts=8),
    "GptOss": _FULL | dict(num_local_experts=8, num_experts_per_tok=2),
    "DeepseekV3": _SHARED | LATENT_ATTENTION,
    "DeepseekV2": _SHARED | LATENT_ATTENTION | dict(topk_method="group_limited_greedy"),
    "Glm4Moe": _SHARED | dict(n_group=2, topk_group=1),
    "HunYuanMoEV1": dict(num_experts=8, moe_topk=2),
    "Llama4": dict(num_local_experts=4, intermediate_size_mlp=256),
    "Gemma4": _FULL
    | dict(enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=48)
    | dict(hidden_size_per_layer_input=0, global_head_dim=32),
}


def family(name, implementation, **changes):
    """A zoo entry with one layer. Llama 4 has one implementation, which runs every expert."""
    chosen = {} if name == "Llama4" else dict(experts_implementation=implementation)
    config = GQA | dict(num_hidden_layers=1) | FAMILIES[name] | chosen | changes
    return decoder(f"{name}ForCausalLM", config)


def swiglu(h):
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def batched(x, ids, weights, first, down, inner=swiglu, biases=(None, None)):
    """Stacks are [experts, out, in], or functions of the ids that give their matrices."""
    flat, rows = ids.flatten(), x.repeat_interleave(ids.shape[1], 0)
    for stack, bias, after in zip((first, down), biases, (inner, lambda y: y), strict=True):
        matrices = stack(flat) if callable(stack) else stack[flat]
        rows = torch.bmm(matrices, rows[..., None])[..., 0]
        rows = after(rows if bias is None else rows + bias[flat])
    return (rows.view(*ids.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def grouped(x, ids, weights, first, down, inner=swiglu, biases=(None, None), masks=False):
    """With `masks`, as under expert parallelism. It takes bf16 alone."""
    experts, (own, order) = len(first), ids.flatten().sort()
    ends = own.float().histc(experts, 0, experts - 1).cumsum(0, dtype=torch.int32)
    rows = x[order // ids.shape[1]]
    for stack, bias, after in zip((first, down), biases, (inner, lambda y: y), strict=True):
        rows = torch._grouped_mm(rows, stack.mT, ends)
        rows = rows if bias is None else rows + bias[own.clamp(max=experts - 1)]
        rows = after(rows.masked_fill((own >= experts)[:, None], 0) if masks else rows)
    rows = torch.empty_like(rows).index_put((order,), rows)
    return (rows.view(*ids.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def stacks(experts=4, width=32, inner=24, dtype=torch.bfloat16):
    shapes = {"first": (experts, 2 * inner, width), "down": (experts, width, inner)}
    return {
        name: (torch.randn(shape) * shape[-1] ** -0.5).to(dtype) for name, shape in shapes.items()
    }


def given_ids(run, ids, width=32, dtype=torch.bfloat16, **weights):
    """A model that takes x, ids and routing weights, and those three."""
    ids = torch.as_tensor(ids)
    inputs = torch.randn(len(ids), width).to(dtype), ids, (torch.rand(ids.shape) + 0.5).to(dtype)
    return Model(run, **(weights or stacks(width=width, dtype=dtype))), *inputs


def routed_by(rule, experts=4, dtype=torch.float32, **tensors):
    """A model of x and the logits. It also returns the ids and weights that `rule` gives."""

    def forward(x, logits, first, down, **own):
        ids, weights = rule(logits, **own)
        return batched(x, ids, weights, first, down), ids, weights

    return Model(forward, **stacks(experts, dtype=dtype), **tensors)


def softmax_rule(logits, normalise=True):
    weights, ids = logits.float().softmax(-1).topk(2)
    return ids, weights / weights.sum(-1, keepdim=True) if normalise else weights


def deepseek_rule(logits, bias, top_k=2, groups=2, kept=1, filling=-torch.inf, normalise=True):
    scores = logits.sigmoid()
    choice = scores + bias
    if groups:
        totals = choice.unflatten(-1, (groups, -1)).topk(2)[0].sum(-1)
        mask = torch.zeros_like(totals).scatter(1, totals.topk(kept, sorted=False)[1], 1)
        mask = mask[..., None].expand(-1, -1, logits.shape[-1] // groups).flatten(1)
        choice = choice.masked_fill(~mask.bool(), filling)
    ids = choice.topk(top_k, sorted=False)[1]
    weights = scores.gather(1, ids)
    return ids, weights / (weights.sum(-1, keepdim=True) + 1e-20) * 2.5 if normalise else weights

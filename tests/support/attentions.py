"""Attention over a cache of a fixed size, as people write it."""

import inspect
import math

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

LENGTH = 27
"""On a GPU, torch pads the rows of such a mask."""


def operands(batch=2, heads=4, groups=2, tokens=1, width=16, dtype=torch.float32, device="cpu"):
    """The query, the new key and value, the caches, the positions and what each token sees."""
    shapes = [(heads, tokens), *[(groups, tokens)] * 2, *[(groups, LENGTH)] * 2]
    tensors = [torch.randn(batch, *shape, width).to(dtype) for shape in shapes]
    position, cached = torch.arange(tokens) + 5, torch.arange(LENGTH)
    padding = torch.arange(batch)[:, None, None, None]
    sees = (cached <= position[:, None]) & (cached >= padding)
    return [tensor.to(device) for tensor in (*tensors, position, sees)]


def repeated(cache, query):
    return cache.repeat_interleave(query.shape[1] // cache.shape[1], 1)


def write(key, value, keys, values, position):
    keys.index_copy_(2, position, key)
    values.index_copy_(2, position, value)


def sdpa(query, key, value, keys, values, position, sees):
    write(key, value, keys, values, position)
    return F.scaled_dot_product_attention(
        query, repeated(keys, query), repeated(values, query), sees
    )


def scores_of(query, keys):
    return query @ repeated(keys, query).mT / math.sqrt(query.shape[-1])


def written_out(query, key, value, keys, values, position, sees):
    write(key, value, keys, values, position)
    scores = scores_of(query, keys).masked_fill(~sees, -math.inf)
    return scores.float().softmax(-1).to(query.dtype) @ repeated(values, query)


def decoder(family, dtype=torch.float32, device="cpu", attention="sdpa", **changes):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "vocab_size": 99,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "pad_token_id": 0,
    }
    config = AutoConfig.for_model(family, **{**sizes, "initializer_range": 0.15, **changes})
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)
    return model.eval().to(device)


def prefilled(model, ids, length=LENGTH):
    """Token 0 is padding. Returns the cache and a mask for all of its length."""
    cache = StaticCache(model.config, max_cache_len=length)
    mask = F.pad(ids != 0, (0, length - ids.shape[1]), value=True)
    model(ids, attention_mask=mask, **cache_argument(model, cache))
    return cache, mask


def cache_argument(model, cache):
    """transformers is renaming it, and `forward` would drop the wrong name without an error."""
    is_renamed = "cache" in inspect.signature(type(model).forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache}

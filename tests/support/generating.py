"""An accelerated model beside a stock one, in fp32, where rounding is too small to move a token."""

import contextlib
import copy
from unittest import mock

import torch
import transformers
from both_hosts import without_codegen
from zoo import GQA, ZOO, decoder

import opgraft
from opgraft.integrations.transformers.decoder import Decoder

IDS = torch.tensor([[0, 0, 0, 11, 57, 8], [90, 41, 7, 133, 20, 77], [0, 31, 32, 5, 99, 64]])
CACHE = "cache" if "cache" in transformers.generation.utils.ALL_CACHE_NAMES else "past_key_values"


def built(name="llama", device="cpu", dtype=torch.float32, **config):
    """One of the zoo, or else the class of that name at the zoo's sizes."""
    entry = ZOO[name] if name in ZOO else decoder(name, GQA | config)
    model = entry.build(dtype).model.to(device)
    model.generation_config.eos_token_id = None
    return model


def prompts(model, rows=3):
    ids = IDS[-rows:].to(model.device) if rows > 1 else IDS[1:2].to(model.device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def codegen_on(device):
    """Inductor's C++ takes long to build, and a CUDA graph is not the same without its code."""
    return without_codegen() if device == "cpu" else contextlib.nullcontext()


@contextlib.contextmanager
def counting_steps():
    """Of our loop: all that it takes, and those among them that transformers takes for it."""
    counts, after = {"all": 0, "stock": 0}, Decoder.logits_after

    def counted(self, tokens):
        logits = after(self, tokens)
        counts["all"] += 1
        counts["stock"] += not self.is_replaying
        return logits

    with mock.patch.object(Decoder, "logits_after", counted):
        yield counts


class Pair:
    def __init__(self, model, **options):
        self.stock, self.device = copy.deepcopy(model), model.device.type
        self.fast = opgraft.accelerate(model, **{"policy": "always", "strict": True} | options)

    def run(self, *args, stock_steps=0, **kwargs):
        with counting_steps() as counts, codegen_on(self.device):
            result = self.fast.generate(*args, **kwargs)
        assert counts["all"] > counts["stock"] and counts["stock"] == stock_steps, counts
        return result

    def results(self, *args, rows=3, stock_steps=0, **kwargs):
        has_inputs = args or {"input_ids", "inputs_embeds"} & {*kwargs}
        kwargs = {
            "max_new_tokens": 12,
            **({} if has_inputs else prompts(self.fast, rows)),
            **kwargs,
        }
        ours = self.run(*args, stock_steps=stock_steps, **kwargs)
        return ours, self.stock.generate(*args, **kwargs)

    def agree(self, *args, **kwargs):
        """Returns the tokens, which the compiled step must have made."""
        ours, theirs = self.results(*args, **kwargs)
        assert ours.tolist() == theirs.tolist()
        return ours

    def both(self, change):
        change(self.stock)
        change(self.fast)

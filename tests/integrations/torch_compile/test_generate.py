"""Inside transformers' own loop, in fp32, where rounding is too small to change a token."""

import pytest
import torch
from devices import DEVICES, needs_gpu
from torch._dynamo.utils import counters
from transformers import CompileConfig
from zoo import ZOO

import opgraft

SITES = {name: ZOO["llama"].sites[name] for name in ("linear", "rms_norm")}


def generate(model, **arguments):
    ids = torch.tensor([[0, 0, 11, 57, 8], [90, 41, 7, 133, 20]], device=model.device)
    return model.generate(
        ids,
        attention_mask=(ids != 0).long(),
        max_new_tokens=6,
        min_new_tokens=6,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **arguments,
    )


def assert_grafted_throughout(run, expected):
    known = len(opgraft.reports())
    counters.clear()
    result = run()
    assert torch.equal(result.sequences, expected.sequences)
    torch.testing.assert_close(result.logits, expected.logits)
    assert {
        tuple(report.fused[name] for name in SITES) for report in opgraft.reports()[known:]
    } == {tuple(SITES.values())}
    assert not counters["graph_break"]


@pytest.mark.parametrize("device", DEVICES)
def test_dynamic_cache_with_a_left_padded_batch(device, monkeypatch):
    if device == "cpu" and torch.__version__ < "2.13":
        # With or without us, Inductor's bounds check for the padding mask does not compile.
        monkeypatch.setattr(torch._inductor.config, "assert_indirect_indexing", False)
    model = ZOO["llama"].build(torch.float32).model.to(device)
    expected = generate(model)
    model.forward = torch.compile(
        model.forward, backend="opgraft", options={"policy": "always", "strict": True}
    )
    assert_grafted_throughout(lambda: generate(model), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_static_cache_and_cuda_graphs_with_a_left_padded_batch(device):
    model = ZOO["llama"].build(torch.float32).model.to(device)
    expected = generate(model)
    options = {"policy": "always", "mode": "reduce-overhead"}
    config = CompileConfig(backend="opgraft", mode=None, options=options, fullgraph=True)
    config._compile_all_devices = True  # transformers would skip a CPU.
    assert_grafted_throughout(
        lambda: generate(model, cache_implementation="static", compile_config=config), expected
    )
    assert device == "cpu" or not counters["inductor"]["cudagraph_skips"]


@needs_gpu
def test_one_word_in_the_compile_config_is_enough():
    model = ZOO["llama"].build(torch.float32).model.cuda()
    config = CompileConfig(backend="opgraft")
    result = generate(model, cache_implementation="static", compile_config=config)
    assert opgraft.reports()[-1].fused["linear"] == SITES["linear"]
    assert torch.equal(result.sequences, generate(model).sequences)
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots

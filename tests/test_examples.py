from functools import partial

import demo
import onnx_llm
import onnxruntime
import pytest
import torch
from decode_loop import STEPS_BETWEEN_SYNCS, DecodeLoop, sample
from grafting import assert_as_accurate_as_eager, run_grafted
from transformers import AutoModelForCausalLM, Qwen2Config
from zoo import ZOO

import opgraft


def test_without_the_hub_the_demo_says_so_and_uses_seeded_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "REPOSITORY", str(tmp_path / "absent"))
    model, _, _ = demo.load()
    assert "seeded weights" in capsys.readouterr().out
    assert model.num_parameters() == 134_515_008


PROMPTS = torch.tensor([[5, 17, 40], [9, 3, 61]])


def greedy(model, count, end_token=None):
    ends = {"eos_token_id": end_token, "pad_token_id": end_token}
    return model.generate(PROMPTS, max_new_tokens=count, do_sample=False, **ends)[:, 3:]


@pytest.mark.parametrize(
    ("name", "backend"), [("llama", None), ("llama", "opgraft"), ("gemma3", "aot_eager")]
)
def test_the_lean_loop_gives_generates_greedy_tokens(name, backend):
    model = ZOO[name].build(torch.float32).model
    compiler = partial(torch.compile, backend=backend, fullgraph=True, disable=not backend)
    known = len(opgraft.reports())
    loop = DecodeLoop(model, compiler, batch=2, length=43)
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (40, 7):
            assert loop.generate(PROMPTS, count).equal(greedy(model, count))
    grafted = [report.fused["decode_attention"] for report in opgraft.reports()[known:]]
    assert grafted == [2] * (backend == "opgraft")


def test_the_lean_loop_stops_soon_after_every_row_has_ended():
    model = ZOO["llama"].build(torch.float32).model
    loop, unended = DecodeLoop(model, batch=2, length=64), greedy(model, 60)
    for end_token in unended[:, :3].unique().tolist():
        assert loop.generate(PROMPTS, 60, end_token).equal(greedy(model, 60, end_token))
    alone = DecodeLoop(model, length=64)
    assert alone.generate(PROMPTS[:1], 60, int(unended[0, 0])).shape == (1, 1)
    assert alone.position == 3 + STEPS_BETWEEN_SYNCS


@pytest.mark.parametrize(("rows", "count"), [(2, 6), (1, 5), (2, 0)])
def test_the_lean_loop_refuses_what_does_not_fit(rows, count):
    loop = DecodeLoop(ZOO["llama"].build(torch.float32).model, batch=2, length=8)
    with pytest.raises(ValueError, match="do not fit"):
        loop.generate(PROMPTS[:rows], count)


def test_sampling_follows_the_softmax_at_its_temperature():
    torch.manual_seed(0)
    logits = torch.tensor([0.0, 1.0, -1.0, 0.5])
    shares = sample(logits.expand(20_000, -1), 0.7).flatten().bincount() / 20_000
    torch.testing.assert_close(shares, (logits / 0.7).softmax(0), atol=0.015, rtol=0)


def test_the_onnx_example_from_export_to_greedy_tokens(tmp_path):
    model, prompt = ZOO["llama"].build(torch.bfloat16).model.float(), [5, 17, 40]
    model.save_pretrained(tmp_path / "tiny")
    source = onnx_llm.exported(str(tmp_path / "tiny"), tmp_path)
    report = opgraft.rewrite(source, tmp_path / "fast.onnx", policy="always")
    assert report.fused == {"linear": 15, "rms_norm": 5, "gated_mlp": 2, "rope": 4}
    expected = model.generate(
        torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=None
    )
    for start in (opgraft.inference_session, onnxruntime.InferenceSession):
        ids = onnx_llm.generate(start(tmp_path / "fast.onnx"), prompt, 12)
        assert ids == expected[0, 3:].tolist()


@pytest.mark.exhaustive
def test_pretrained_logits_are_as_accurate_as_eagers():
    try:
        model = AutoModelForCausalLM.from_pretrained(demo.REPOSITORY, dtype=torch.bfloat16)
    except OSError:
        pytest.skip("the hub cannot be reached")
    wrapped = ZOO["llama"].build(torch.bfloat16)
    wrapped.model = model
    ids = torch.tensor([[504, 3575, 282, 4649, 314, 7042, 28, 284]])
    inputs = ids, torch.ones_like(ids), torch.arange(8)[None]
    logits, report = run_grafted(wrapped, *inputs)
    assert report.fused == {"linear": 211, "rms_norm": 61, "gated_mlp": 30, "rope": 60}
    assert_as_accurate_as_eager(logits, wrapped, *inputs, exact_dtype=torch.float32)


def test_the_export_of_a_model_whose_config_has_no_head_size(tmp_path):
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, vocab_size=50)
    config = Qwen2Config(**sizes, num_key_value_heads=2, num_hidden_layers=1)
    model, prompt = AutoModelForCausalLM.from_config(config).eval(), [5, 17, 40]
    model.save_pretrained(tmp_path / "tiny")
    session = onnxruntime.InferenceSession(onnx_llm.exported(str(tmp_path / "tiny"), tmp_path))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)
    assert onnx_llm.generate(session, prompt, 5) == expected[0, 3:].tolist()

import demo
import onnx_llm
import onnxruntime
import pytest
import torch
from grafting import assert_as_accurate_as_eager, run_grafted
from transformers import AutoModelForCausalLM, Qwen2Config
from zoo import ZOO

import opgraft


def test_without_the_hub_the_demo_says_so_and_uses_seeded_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "REPOSITORY", str(tmp_path / "absent"))
    model, _ = demo.load()
    assert "seeded weights" in capsys.readouterr().out
    assert model.num_parameters() == 134_515_008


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

"""Pretrained models give eager's answers. They are downloaded: run `pytest -m exhaustive`."""

import pytest
import torch
import transformers
from grafting import assert_as_accurate_as_eager, run_compiled
from zoo import Classifier, Decoder, EncoderDecoder

pytestmark = pytest.mark.exhaustive
TEXT = "Translate to German: The capital of France is"


def pythia():
    name = "EleutherAI/pythia-70m"
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = ids, torch.ones_like(ids), torch.arange(ids.shape[1])[None]
    return Decoder(model), inputs, {"linear": 25, "rope": 12}


def flan_t5():
    name = "google/flan-t5-small"
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    inputs = ids, model.generate(ids, max_new_tokens=6)
    return EncoderDecoder(model), inputs, {"linear": 145, "rms_norm": 42, "gated_mlp": 16}


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), 224, mode="bilinear")
    return Classifier(model), (images,), {"pointwise_conv": 36, "linear": 1}


@pytest.mark.parametrize("load", [pythia, flan_t5, resnet])
def test_every_site_is_grafted_and_the_answers_are_eagers(load):
    model, inputs, sites = load()
    result, report = run_compiled(model.eval(), *inputs)
    assert report.fused == sites
    assert torch.equal(result.argmax(-1), model(*inputs).argmax(-1))
    assert_as_accurate_as_eager(result, model, *inputs)

"""Both samplers, beside transformers' own processors and the inverse of their distribution."""

import pytest
import torch
import transformers as hf
from devices import TRITON_DEVICE

from opgraft.integrations.transformers.sampling import Sampler, settings_of

IDS = torch.tensor([[3, 5, 5, 70], [1, 2, 8, 9], [60, 61, 4, 4]])
on_each_sampler = pytest.mark.parametrize("sampler", ["numpy", "triton"])


def picked(sampler, processors, logits, uniform, steps=1):
    device = TRITON_DEVICE if sampler == "triton" else "cpu"
    settings = settings_of(processors, uniform is not None, IDS.shape[1])
    state, logits = Sampler(settings, IDS, logits.to(device)), logits.to(device)
    pick, tokens = state._on_gpu if sampler == "triton" else state._on_cpu, []
    for _ in range(steps):
        tokens.append(pick(logits, None if uniform is None else uniform.to(device)).cpu())
        state._length += 1
    return torch.stack(tokens, 1)


def warpers(temperature=None, top_k=None, top_p=None, min_p=None):
    kinds = (
        hf.TemperatureLogitsWarper,
        hf.TopKLogitsWarper,
        hf.TopPLogitsWarper,
        hf.MinPLogitsWarper,
    )
    values = temperature, top_k, top_p, min_p
    return [kind(value) for kind, value in zip(kinds, values, strict=True) if value is not None]


@on_each_sampler
@pytest.mark.parametrize(
    ("vocabulary", "spread", "values"),
    [
        (77, 1, {}),
        (77, 1, {"top_k": 1}),
        (77, 1, {"top_k": 9, "top_p": 0.0}),
        (77, 1, {"top_k": 500, "min_p": 0.3}),
        (9001, 3, {"temperature": 0.7, "top_k": 50, "top_p": 0.9}),
        (9001, 3, {"top_p": 0.8, "min_p": 0.01}),
        (9001, 0.3, {"top_k": 200}),
        (9001, 0.3, {"top_p": 0.6}),
    ],
)
def test_a_draw_is_the_quantile_of_transformers_distribution(sampler, vocabulary, spread, values):
    """Logits in bf16 tie often. Each draw aims at the middle of a kept token's share."""
    logits = (spread * torch.randn(3, vocabulary) - torch.tensor([[0], [40], [-9]])).bfloat16()
    processors = [hf.RepetitionPenaltyLogitsProcessor(1.3), *warpers(**values)]
    with pytest.MonkeyPatch.context() as patch:  # Which of the tied tokens it keeps is left open.
        patch.setattr(torch, "sort", lambda x, sort=torch.sort, **k: sort(x, stable=True, **k))
        chances = hf.LogitsProcessorList(processors)(IDS, logits.float()).double().softmax(-1)
    middles = chances.cumsum(1) - chances / 2
    least = chances.masked_fill(chances < 1e-5, 2).argmin(1, keepdim=True)
    for expected in (least, torch.multinomial(chances, 1)):
        uniform = middles.gather(1, expected)[:, 0].float()
        assert picked(sampler, processors, logits, uniform).equal(expected)


@on_each_sampler
@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_the_ends_of_the_range_give_kept_tokens(sampler, uniform):
    logits = torch.zeros(3, 100).index_fill(1, torch.tensor([20, 30, 40]), 5)
    tokens = picked(sampler, warpers(top_k=3), logits, torch.full((3,), uniform))
    assert tokens.unique().tolist() == [40 if uniform else 20]


@on_each_sampler
def test_greedy_steps_with_a_penalty_bans_ties_and_a_nan(sampler):
    logits = torch.randn(3, 1100).round()
    logits[:, [5, 7, 1099]], logits[2, 900] = 6, torch.nan
    processors = [
        hf.RepetitionPenaltyLogitsProcessor(9.0),
        hf.MinNewTokensLengthLogitsProcessor(4, 2, [7]),
        hf.SuppressTokensAtBeginLogitsProcessor([1099], 4),
    ]
    ids = IDS
    for _ in range(5):
        ids = torch.cat([ids, hf.LogitsProcessorList(processors)(ids, logits).argmax(1, True)], 1)
    assert picked(sampler, processors, logits, None, steps=5).equal(ids[:, 4:])


@on_each_sampler
def test_a_row_that_cannot_be_sampled_is_marked(sampler):
    logits = torch.randn(3, 100)
    logits[0], logits[1, 50] = -torch.inf, torch.nan
    tokens = picked(sampler, warpers(top_k=5), logits, torch.rand(3))
    assert (tokens[:, 0] < 0).tolist() == [True, True, False]


@pytest.mark.parametrize(
    "processors",
    [
        [hf.TopPLogitsWarper(0.5), hf.TopKLogitsWarper(3)],
        [hf.TopKLogitsWarper(3), hf.RepetitionPenaltyLogitsProcessor(2.0)],
        [hf.TopPLogitsWarper(0.5, min_tokens_to_keep=2)],
        [hf.TopKLogitsWarper(3, filter_value=-5.0)],
        [type("Own", (hf.TemperatureLogitsWarper,), {})(2.0)],
        [hf.RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=5)],
        [hf.SuppressTokensAtBeginLogitsProcessor([1], 5)],
    ],
)
def test_processors_that_mean_something_else_are_not_taken_over(processors):
    assert settings_of(processors, True, 4) is None

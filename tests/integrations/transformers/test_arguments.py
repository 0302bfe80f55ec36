"""Each of `generate`'s arguments gives what stock gives, through the compiled step or by stock."""

import copy
import functools
import warnings

import pytest
import torch
import transformers
from devices import DEVICES
from generating import CACHE, IDS, Pair, built, codegen_on, counting_steps, prompts
from tokenizers import Tokenizer, decoders, models
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from zoo import VOCAB

import opgraft
from opgraft.integrations.transformers import loop
from opgraft.integrations.transformers.replay import Workspace

pytestmark = pytest.mark.filterwarnings("error:opgraft")


@functools.cache
def shared_pair(device):
    return Pair(built(device=device))


@pytest.fixture(params=[*DEVICES, "cpu, a step ahead"])
def pair(request, monkeypatch):
    """A GPU takes the next step before the host has seen a token. The CPU can pretend to."""
    if "ahead" in request.param:
        monkeypatch.setattr(loop, "_RUN_AHEAD_ON", ("cpu",))
    return shared_pair(request.param.partition(",")[0])


@pytest.fixture
def plain(pair):
    """The new tokens, with no end."""
    return pair.stock.generate(**prompts(pair.stock), max_new_tokens=12)[:, IDS.shape[1] :].tolist()


@functools.cache
def tokenizer():
    vocabulary = {f"<{i}>": i for i in range(VOCAB)} | {
        c: VOCAB + i for i, c in enumerate("abcdef")
    }
    words = Tokenizer(models.BPE(vocabulary, []))
    words.decoder = decoders.Fuse()
    words.add_tokens([f"<{i}>" for i in range(VOCAB)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<0>", padding_side="left"
    )


class Streamer:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append((tokens.device.type, tokens.tolist()))

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize("rows", [1, 3])
def test_greedy_tokens_of_a_left_padded_batch(pair, rows):
    assert pair.agree(rows=rows).shape == (rows, 18)


def test_rows_end_at_any_of_several_end_tokens_and_are_padded(pair, plain):
    ends = [plain[0][2], plain[1][5], plain[2][7]]
    result = pair.agree(eos_token_id=ends, pad_token_id=3)
    assert result.shape[1] <= 14 and result[0, -1] == 3


def test_penalty_suppressed_tokens_and_least_lengths(pair, plain):
    cases = [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.5},
        {"suppress_tokens": [*plain[0][1:4], VOCAB + 5]},
        {"begin_suppress_tokens": [plain[1][0], plain[0][1]]},
        {"min_new_tokens": 4, "eos_token_id": plain[0][3]},
        {"min_length": 10, "eos_token_id": [plain[0][3], plain[1][4]]},
        {"max_new_tokens": None, "max_length": 9},
    ]
    for case in cases:
        assert pair.agree(**case)[:, 6:].tolist() != plain, case


def test_settings_come_from_the_models_config_and_the_calls(pair, plain, monkeypatch):
    for model in (pair.stock, pair.fast):
        monkeypatch.setattr(model.generation_config, "repetition_penalty", 1.7)
    config, ids = GenerationConfig(max_new_tokens=7), IDS[1:2].to(pair.device)
    result = pair.run(ids, config)
    assert result.equal(pair.stock.generate(ids, config)) and result.shape == (1, 13)


def test_inputs_embeds(pair):
    given = prompts(pair.fast)
    embeds = pair.fast.get_input_embeddings()(given.pop("input_ids"))
    assert pair.agree(inputs_embeds=embeds, **given).shape == (3, 12)


def test_positions_of_the_callers_own(pair, plain):
    given = prompts(pair.fast)
    positions = 3 * given["attention_mask"].cumsum(1)
    assert pair.agree(**given, position_ids=positions)[:, 6:].tolist() != plain


@pytest.mark.parametrize("ends_at", [1, 4, None])
def test_nothing_is_streamed_past_the_end(pair, plain, ends_at):
    ours, theirs = Streamer(), Streamer()
    given = prompts(pair.fast, 1) | {"max_new_tokens": 8}
    given["eos_token_id"] = ends_at and plain[1][ends_at]
    pair.run(**given, streamer=ours)
    pair.stock.generate(**given, streamer=theirs)
    assert ours.calls == theirs.calls


@pytest.mark.parametrize("where", ["keyword", "config", "model"])
def test_stop_strings(pair, plain, where, monkeypatch, caplog):
    strings = [f"{plain[0][3]}><{plain[0][4]}>", *(f"<{row[6]}>" for row in plain[1:])]
    settings = {"max_new_tokens": 12, "eos_token_id": 2, "stop_strings": strings}
    if where == "model":
        for model in (pair.stock, pair.fast):
            monkeypatch.setattr(model.generation_config, "stop_strings", strings)
        del settings["stop_strings"]
    given = settings if where == "keyword" else {"generation_config": GenerationConfig(**settings)}
    given |= prompts(pair.fast) | {"tokenizer": tokenizer()}
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    result = pair.run(**given)
    assert "deprecated" not in caplog.text
    assert result.equal(pair.stock.generate(**given)) and result.shape[1] < 18


def test_a_users_processor_and_criterion_see_what_they_would_in_stock(pair):
    def calls_in(generate):
        calls = []

        def processor(ids, scores):
            calls.append((ids.device.type, ids.tolist()))
            return scores.roll(len(calls), 1)

        def criterion(ids, scores):
            calls.append((ids.device.type, ids.tolist(), scores))
            return torch.arange(3, device=ids.device) + 9 < ids.shape[1]

        own = {"stopping_criteria": StoppingCriteriaList([criterion]), "eos_token_id": 2}
        for processors in ([processor], []):
            own["logits_processor"] = LogitsProcessorList(processors)
            calls.append(generate(**prompts(pair.fast), max_new_tokens=12, **own).tolist())
        return calls

    assert calls_in(pair.run) == calls_in(pair.stock.generate)


def test_processors_that_are_not_fused_still_get_the_compiled_step(pair, plain):
    result = pair.agree(
        no_repeat_ngram_size=1, bad_words_ids=[plain[0][2:4]], forced_eos_token_id=2
    )
    assert result[:, -1].tolist() == [2] * 3


def test_the_returned_dictionary_has_scores_logits_and_the_cache(pair):
    given = prompts(pair.fast) | dict(max_new_tokens=5, repetition_penalty=1.3)
    given |= dict(return_dict_in_generate=True, output_scores=True, output_logits=True)
    ours, theirs = pair.run(**given), pair.stock.generate(**given)
    assert type(ours) is type(theirs) and [*ours] == [*theirs]
    assert type(ours[CACHE]) is type(theirs[CACHE])
    torch.testing.assert_close(
        *(
            [r.sequences, r.scores, r.logits, [*map(keys_of, r[CACHE].layers)]]
            for r in (ours, theirs)
        ),
        atol=1e-4,
        rtol=1e-4,
    )


def keys_of(layer):
    return layer.keys, layer.values


@pytest.mark.parametrize("kind", ["returned", "dynamic", "static"])
def test_a_conversation_goes_on_from_its_cache(pair, plain, kind):
    def talk(generate, model):
        caches = {
            "returned": lambda: None,
            "dynamic": transformers.DynamicCache,
            "static": lambda: transformers.StaticCache(model.config, max_cache_len=64),
        }
        cache, given, texts = caches[kind](), prompts(model), []
        for ends in ([row[2 + i] for i, row in enumerate(plain)], None, None):
            settings = dict(return_dict_in_generate=True, eos_token_id=ends, pad_token_id=3)
            settings["disable_compile"] = model is pair.stock
            result = generate(**given, **{CACHE: cache}, max_new_tokens=6, **settings)
            assert cache is None or result[CACHE] is cache
            cache, ids = result[CACHE], torch.cat([result.sequences, given["input_ids"][:, 3:6]], 1)
            texts.append((result.sequences.tolist(), int(cache.get_seq_length())))
            given = {"input_ids": ids, "attention_mask": (ids != 0).long()}
        return texts

    assert talk(pair.run, pair.fast) == talk(pair.stock.generate, pair.stock)


def test_samples_repeat_under_one_seed_and_differ_between_rows(pair):
    def sampled(seed):
        torch.manual_seed(seed)
        settings = dict(do_sample=True, top_p=0.95, temperature=1.2, num_return_sequences=4)
        return pair.run(**prompts(pair.fast, 1), max_new_tokens=12, **settings)

    first = sampled(1)
    assert first.equal(sampled(1)) and not first.equal(sampled(2))
    assert len(first.unique(dim=0)) == 4


@pytest.mark.parametrize("device", DEVICES)
def test_sampled_tokens_follow_stocks_distribution(device):
    """Each token's rank in the distribution that stock gives for its own past is uniform."""
    pair, new = shared_pair(device), 200
    settings = dict(temperature=0.7, top_k=20, top_p=0.85, min_p=0.1, repetition_penalty=1.4)
    torch.manual_seed(0)
    ids = pair.run(
        IDS[1:2].to(device), do_sample=True, max_new_tokens=new, num_return_sequences=4, **settings
    )
    processors = LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.4),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(20),
            transformers.TopPLogitsWarper(0.85),
            transformers.MinPLogitsWarper(0.1),
        ]
    )
    logits, ranks = pair.stock(ids).logits, []
    for length in range(6, 6 + new):
        chances = processors(ids[:, :length], logits[:, length - 1]).softmax(-1)
        own = chances.gather(1, ids[:, length, None])
        assert own.all()
        ranks.append((chances * (chances > own)).sum(1) + own[:, 0] * torch.rand(4, device=device))
    ranks = torch.cat(ranks).sort().values.cpu()
    # Kolmogorov and Smirnov's bound at a level of 0.001.
    assert (ranks - torch.linspace(0, 1, len(ranks))).abs().max() < 1.95 / len(ranks) ** 0.5


def test_scores_that_cannot_be_sampled_are_an_error(pair, plain):
    table, token = pair.fast.get_input_embeddings().weight, plain[1][3]
    assert token not in IDS[1]
    pair.agree(rows=1)
    row, table[token] = table[token].clone(), torch.nan
    try:
        with pytest.raises(RuntimeError, match="cannot sample"):
            pair.run(**prompts(pair.fast, 1), do_sample=True, top_k=1, max_new_tokens=9)
    finally:
        table[token] = row


@pytest.mark.parametrize("kind", ["logits_processor", "stopping_criteria"])
def test_a_callback_may_change_the_model_in_the_middle(pair, plain, kind):
    def changed(generate, model):
        layer = model.model.layers[0].mlp.down_proj
        weight = layer.weight

        def callback(ids, scores):
            if ids.shape[1] == 10:
                layer.weight = torch.nn.Parameter(-weight)
            return scores if kind == "logits_processor" else False

        try:
            return generate(**prompts(model), max_new_tokens=12, **{kind: [callback]}).tolist()
        finally:
            layer.weight = weight

    result = changed(pair.run, pair.fast)
    assert result == changed(pair.stock.generate, pair.stock)
    assert [row[6:] for row in result] != plain


def test_a_processor_may_transpose_a_weight_where_it_lies(pair, plain):
    def changed(generate, model):
        weight = model.model.layers[0].self_attn.o_proj.weight
        data = weight.data

        def transpose(ids, scores):
            weight.data = data.t() if ids.shape[1] >= 10 else data
            return scores

        try:
            given = prompts(model) | {"max_new_tokens": 12, "logits_processor": [transpose]}
            return generate(**given).tolist()
        finally:
            weight.data = data

    result = changed(pair.run, pair.fast)
    assert result == changed(pair.stock.generate, pair.stock)
    assert [row[6:] for row in result] != plain


def test_a_criterion_may_read_the_callers_cache(pair):
    def stopped(generate):
        cache = transformers.DynamicCache()
        criteria = StoppingCriteriaList([lambda *_: cache.get_seq_length() >= 9])
        given = {CACHE: cache, "stopping_criteria": criteria, "max_new_tokens": 12}
        return generate(**prompts(pair.fast, 1), **given).tolist(), cache.layers[1].keys

    torch.testing.assert_close(stopped(pair.run), stopped(pair.stock.generate), atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_longer_texts_other_values_and_nearby_batches_compile_nothing(device, monkeypatch):
    pair, kernels = shared_pair(device), []
    pair.agree()
    known = len(opgraft.reports())
    if device == "cuda":
        knobs = pytest.importorskip("triton").knobs.runtime
        monkeypatch.setattr(knobs, "jit_post_compile_hook", lambda **k: kernels.append(k["repr"]))
    long = torch.randint(3, VOCAB, (4, 2100), device=device)
    pair.agree(long, attention_mask=torch.ones_like(long).triu(), max_new_tokens=5)
    pair.agree(long[:, :250], max_new_tokens=20)
    pair.run(long[:3, :9], max_new_tokens=3, do_sample=True, top_k=1, temperature=0.3)
    opgraft.release(pair.fast)
    pair.agree()
    assert len(opgraft.reports()) == known and not kernels


def test_the_cache_grows_in_the_middle_of_a_call(pair, monkeypatch):
    monkeypatch.setattr("opgraft.integrations.transformers.decoder._LEAST_CAPACITY", 16)
    monkeypatch.setattr("opgraft.integrations.transformers.decoder._MOST_RESERVED", 2)
    memories, lay_out = [], Workspace._laid_out

    def watched(workspace, *arguments):
        tensors = lay_out(workspace, *arguments)
        assert all(memory.expired() for memory in memories)
        memories.append(StorageWeakRef(tensors[0].untyped_storage()))
        return tensors

    monkeypatch.setattr(Workspace, "_laid_out", watched)
    opgraft.release(pair.fast)
    pair.agree(max_new_tokens=60, repetition_penalty=1.2)
    assert len(memories) > 2


def test_under_inference_mode_and_with_a_static_cache(pair):
    with torch.inference_mode():
        expected = pair.agree()
    given = prompts(pair.fast) | {"max_new_tokens": 12}
    assert pair.run(**given, cache_implementation="static").equal(expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_pipeline(device):
    pair, texts = shared_pair(device), ["<11><57><8>", "<90><41><7><133>"]

    def answers(model):
        run = transformers.pipeline("text-generation", model, tokenizer=tokenizer(), device=device)
        return run(texts, max_new_tokens=6, do_sample=False, batch_size=2)

    with counting_steps() as counts, codegen_on(device):
        assert answers(pair.fast) == answers(pair.stock)
    assert counts == {"all": 5, "stock": 0}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"num_beams": 2}, "asks for beam search"),
        ({"prompt_lookup_num_tokens": 2}, "asks for assisted generation"),
        ({"assistant_model": built}, "asks for assisted generation"),
        ({"output_hidden_states": True}, "has output_hidden_states"),
        ({"output_attentions": True}, "has output_attentions"),
        ({"use_cache": False}, "use_cache is off"),
        ({"disable_compile": True}, "has disable_compile"),
        ({CACHE: type("Own", (transformers.DynamicCache,), {})}, "the cache is a Own"),
    ],
)
def test_anything_else_is_stocks_and_says_why_once(arguments, reason):
    pair = copy.deepcopy(shared_pair("cpu"))

    def run(model):
        given = {name: value() if callable(value) else value for name, value in arguments.items()}
        return model.generate(IDS[1:2], max_new_tokens=5, return_dict_in_generate=True, **given)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours, again = run(pair.fast), run(pair.fast)
    assert [reason in str(w.message) for w in caught if "opgraft" in str(w.message)] == [True]
    theirs = run(pair.stock)
    assert [*ours] == [*theirs] and ours.sequences.equal(theirs.sequences)
    assert again.sequences.equal(theirs.sequences)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"temprature": 0.5}, "temprature"),
        ({"stop_strings": ["a"]}, "could not locate a tokenizer"),
    ],
)
def test_a_wrong_argument_gets_stocks_error(arguments, error):
    with pytest.raises(ValueError, match=error):
        shared_pair("cpu").fast.generate(IDS[1:2], max_new_tokens=2, **arguments)

"""A replay has no guards, yet every change to the model takes effect at the next call."""

import copy
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from devices import DEVICES, needs_gpu
from generating import CACHE, IDS, Pair, built, codegen_on, counting_steps, prompts
from transformers import DynamicLayer, StaticCache
from transformers.models.llama import modeling_llama

import opgraft
from opgraft.integrations.transformers.replay import Workspace
from opgraft.integrations.transformers.sampling import Sampler

pytestmark = pytest.mark.filterwarnings("error:opgraft")


@pytest.fixture(params=DEVICES)
def pair(request):
    return Pair(built(device=request.param))


def shuffled(model):
    return {name: tensor.flip(0).clone() for name, tensor in model.state_dict().items()}


def test_new_weights_take_effect_and_compile_nothing(pair):
    texts, known = [pair.agree(rows=1)], len(opgraft.reports())
    old = weakref.ref(pair.fast.lm_head.weight)
    for change in (
        lambda model: model.load_state_dict(shuffled(model)),
        lambda model: model.load_state_dict(shuffled(model), assign=True),
        lambda model: setattr(model.lm_head.weight, "data", -model.lm_head.weight.data),
        lambda model: setattr(model.lm_head, "weight", model.model.embed_tokens.weight),
        lambda model: model.load_state_dict(
            shuffled(model) | {"lm_head.weight": -model.lm_head.weight}, assign=True
        ),
    ):
        pair.both(change)
        texts.append(pair.agree(rows=1))
        assert not texts[-1].equal(texts[-2])
    gc.collect()
    assert len(opgraft.reports()) == known and old() is None


def test_weights_that_the_model_drops_during_a_call_are_not_read_from_freed_memory(pair):
    class Mover:
        def __init__(self):
            self.fillers = []

        def put(self, tokens):
            for weight in pair.fast.parameters():
                weight.data = weight.data.clone()
                self.fillers.append(torch.full_like(weight, torch.nan))

        def end(self):
            pass

    given = prompts(pair.fast, 1) | {"max_new_tokens": 12}
    assert pair.run(**given, streamer=Mover()).equal(pair.stock.generate(**given))


def set_activation(model, slope):
    mlp = model.model.layers[0].mlp
    del mlp.act_fn
    mlp.act_fn = partial(torch.nn.functional.leaky_relu, negative_slope=slope)


def resize(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(200, mean_resizing=False)
    model.lm_head.weight[160:] *= 50


def test_changes_of_structure_take_effect(pair, monkeypatch):
    texts = [pair.agree(rows=1)]
    for change in (
        lambda model: setattr(model.model.layers[1].self_attn, "scaling", 3.0),
        lambda model: setattr(model.config, "num_hidden_layers", 1),
        lambda model: set_activation(model, 0.0),
        lambda model: set_activation(model, -3.0),
        resize,
        lambda model: monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: 9 * x),
    ):
        pair.both(change)
        texts.append(pair.agree(rows=1))
        assert not texts[-1].equal(texts[-2])


def test_another_type(pair):
    pair.agree(rows=1)
    pair.both(lambda model: model.to(torch.float64))
    pair.agree(rows=1)
    pair.fast.to(torch.bfloat16)
    pair.run(**prompts(pair.fast, 1), max_new_tokens=3)
    assert "bf16" in opgraft.reports()[-1].sites[0].problem


def test_autocast(pair):
    pair.agree(rows=1)
    given = dict(max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    with torch.autocast(pair.device, torch.bfloat16):
        logits = pair.run(**prompts(pair.fast, 1), **given).logits[1]
    assert logits.equal(logits.bfloat16().float())


@needs_gpu
def test_another_device_and_another_stream():
    pair = Pair(built())
    for device in ("cuda", "cpu", "cuda"):
        pair.both(lambda model, device=device: model.to(device))
        pair.device = device
        pair.agree()
    with torch.cuda.stream(torch.cuda.Stream()):
        pair.agree()


def test_a_new_hook_runs_at_every_step_until_it_is_removed(pair):
    before, calls = pair.agree(rows=1), []

    def hook(module, inputs, output):
        calls.append(module)
        return -output

    handle = pair.fast.model.layers[0].mlp.register_forward_hook(hook)
    with pytest.warns(match="model.layers.0.mlp has a forward hook"):
        assert not pair.fast.generate(**prompts(pair.fast, 1), max_new_tokens=12).equal(before)
    assert len(calls) == 12
    handle.remove()
    pair.fast(IDS.to(pair.device), output_hidden_states=True)  # It leaves hooks of its own.
    pair.agree(rows=1)


def test_a_compiled_forward_takes_the_prompt_and_a_replaced_one_takes_all():
    pair, graphs = Pair(built()), []
    pair.fast.forward = torch.compile(
        pair.fast.forward, backend=lambda graph, _: graphs.append(graph) or graph
    )
    pair.agree(rows=1)
    assert graphs
    pair.fast.lm_head.forward = lambda x: x
    with pytest.warns(match="the forward of lm_head has been replaced"):
        pair.fast.generate(IDS[1:2], max_new_tokens=1)


def test_two_threads_whose_steps_alternate(pair):
    barrier = threading.Barrier(2, timeout=120)

    class Waiting:
        def put(self, _):
            barrier.wait()

        def end(self):
            pass

    def generate(ids):
        return pair.fast.generate(ids, max_new_tokens=12, streamer=Waiting()).tolist()

    texts = [IDS[1:2].to(pair.device), IDS[2:, 1:].to(pair.device)]
    expected = [pair.stock.generate(ids, max_new_tokens=12).tolist() for ids in texts]
    with codegen_on(pair.device), ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            assert [*pool.map(generate, texts)] == expected


@pytest.mark.parametrize(
    "where",
    [
        "hosts.fx.recording.Recorder._stages",
        "hosts.fx.recording._line",
        "integrations.torch_compile.graft_pass.build_kernels",
        "integrations.transformers.loop._Text.padded",
    ],
)
def test_ctrl_c_leaves_the_next_call_right(pair, where, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"opgraft.{where}", interrupt)
        pair.agree(rows=1)
    assert not torch.compiler.is_compiling()
    pair.agree(rows=1)


def test_a_copy_is_accelerated_and_has_its_own_weights(pair):
    original, before = pair.fast, pair.agree(rows=1)
    for copied in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        assert type(copied) is type(original)
    pair.fast = copied
    pair.both(lambda model: model.lm_head.weight.neg_())
    assert not pair.agree(rows=1).equal(before)
    assert original.generate(**prompts(original, 1), max_new_tokens=12).equal(before)


def test_a_saved_model_is_a_stock_one(tmp_path):
    pair = Pair(built())
    pair.agree(rows=1)
    pair.fast.save_pretrained(tmp_path / "fast")
    pair.stock.save_pretrained(tmp_path / "stock")
    fast, stock = ({f.name: f.read_bytes() for f in d.iterdir()} for d in tmp_path.iterdir())
    assert fast == stock and "model.safetensors" in fast


def test_restore_undoes_it():
    model = built()
    kind, names, signature = type(model), {*vars(model)}, inspect.signature(model.generate)
    assert opgraft.accelerate(opgraft.accelerate(model)) is model
    assert inspect.signature(model.generate) == signature
    assert opgraft.restore(opgraft.restore(model)) is model and {*vars(model)} == names
    assert type(model) is kind


def test_a_wrapped_generate_is_accelerated_until_it_is_restored():
    pair = Pair(built())
    pair.fast.generate = partial(pair.fast.generate, do_sample=False)
    expected = pair.agree(rows=1)
    opgraft.restore(pair.fast)
    with counting_steps() as steps:
        assert pair.fast.generate(**prompts(pair.fast, 1), max_new_tokens=12).equal(expected)
    assert not steps["all"]


def test_the_last_reference_frees_the_weights_at_once(pair):
    for _ in range(2):  # Compiling leaves garbage.
        gc.collect()
        pair.agree(rows=1)
    weight = weakref.ref(pair.fast.lm_head.weight)
    del pair.fast
    assert weight() is None


def test_no_call_keeps_its_prompts_cache_alive(pair, monkeypatch):
    held, update = [], DynamicLayer.update

    def watched(*arguments, **named):
        held.extend(map(weakref.ref, results := update(*arguments, **named)))
        return results

    monkeypatch.setattr(DynamicLayer, "update", watched)
    pair.agree(rows=1)
    gc.collect()
    assert held and all(tensor() is None for tensor in held)


def test_another_default_device(pair):
    given = prompts(pair.fast) | {"max_new_tokens": 6, "suppress_tokens": [5]}
    with torch.device("meta" if pair.device == "cpu" else "cuda"):
        pair.agree(**given)


def test_a_call_that_fails_in_stock_too_does_not_spoil_later_ones():
    pair = Pair(built(), strict=False)
    cache = partial(StaticCache, pair.fast.config)
    with pytest.warns(match="IndexError"), pytest.raises(IndexError):
        pair.run(IDS[1:2], max_new_tokens=6, **{CACHE: cache(max_cache_len=6)})
    assert pair.run(IDS[1:2], max_new_tokens=6, **{CACHE: cache(max_cache_len=20)}).shape == (1, 12)


def test_a_sampler_that_fails_leaves_the_tokens_to_transformers(monkeypatch):
    monkeypatch.setattr(Sampler, "__call__", lambda *_: 1 / 0)
    with pytest.warns(match="own processors pick the tokens"):
        Pair(built(), strict=False).agree(rows=1)


@needs_gpu
def test_another_thread_may_draw_random_numbers_during_a_capture():
    draws = []

    @torch.library.custom_op("test_changes::pauses", mutates_args=())
    def pauses(x: torch.Tensor) -> torch.Tensor:
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as pool:
                draws.append(pool.submit(torch.rand, 1, device="cuda").result())
        return x.clone()

    pauses.register_fake(torch.empty_like)
    model = built(device="cuda")
    odd = type("Odd", (torch.nn.Module,), {"forward": lambda _, x: pauses(x)})()
    model.model.norm = torch.nn.Sequential(model.model.norm, odd)
    Pair(model).agree()
    assert len(draws) == 1


@needs_gpu
def test_a_captured_step_outlives_torchs_workspaces_for_cublas():
    x = torch.randn(16, 1 << 16, device="cuda")  # So long that cuBLAS splits the sums.
    step = Workspace(x.device).capture("key", [], lambda: x @ x.T)
    expected = step().clone()
    held = torch.cuda.memory_allocated()
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() == held
    torch.cuda.empty_cache()
    filler = torch.zeros(64 << 20, dtype=torch.uint8, device="cuda")
    assert step().equal(expected) and not filler.any()


@needs_gpu
def test_release_frees_the_cache():
    pair = Pair(built(device="cuda"))
    pair.agree()
    opgraft.release(pair.fast)
    before = torch.cuda.memory_allocated()
    pair.agree()
    held = torch.cuda.memory_allocated()
    opgraft.release(pair.fast)
    assert held - torch.cuda.memory_allocated() > 4 * 4 * 2 * 256 * 32 * 4
    assert torch.cuda.memory_allocated() <= before + (64 << 20)  # cuBLAS keeps some for a stream.


@needs_gpu
def test_an_op_that_waits_for_the_gpu_leaves_generate_working():
    @torch.library.custom_op("test_changes::waits", mutates_args=())
    def waits(x: torch.Tensor) -> torch.Tensor:
        return x * float(x.sum() == x.sum())

    waits.register_fake(torch.empty_like)
    model = built(device="cuda")
    odd = type("Odd", (torch.nn.Module,), {"forward": lambda _, x: waits(x)})()
    model.model.norm = torch.nn.Sequential(model.model.norm, odd)
    pair, given = Pair(model, strict=False), prompts(model) | {"max_new_tokens": 6}
    with pytest.warns(match="the step waits for the GPU"):
        assert pair.fast.generate(**given).equal(pair.stock.generate(**given))
    assert pair.stock.generate(**given, do_sample=True).shape == (3, 12)
    torch.cuda.empty_cache()
    Pair(built(device="cuda")).agree()


def test_what_cannot_generate_and_unknown_options_are_errors():
    with pytest.raises(TypeError, match="not a LlamaModel"):
        opgraft.accelerate(built().model)
    with pytest.raises(ValueError, match="unknown option 'polcy'"):
        opgraft.accelerate(built(), polcy="always")
    with pytest.raises(ValueError, match="unknown mode 'fast'"):
        opgraft.accelerate(built(), mode="fast")


def test_options_reach_the_compiler():
    Pair(built(), disable=["decode_attention"], verify=True).agree(rows=1)
    report = opgraft.reports()[-1]
    assert report.fused["linear"] == 15 and not report.fused["decode_attention"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_the_first_call_says_that_it_compiles(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    pair = Pair(built())
    for count in (int(is_terminal), 0):
        pair.agree(rows=1)
        assert capsys.readouterr().err.count("compiling the decode step of Llama") == count

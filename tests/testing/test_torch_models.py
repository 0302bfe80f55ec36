import copy
import dataclasses
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from attentions import cache_argument
from both_hosts import without_codegen
from devices import DEVICES, DTYPES
from transformers import DynamicCache, StaticCache
from zoo import ZOO

from opgraft.integrations.torch_compile import backend
from opgraft.integrations.torch_compile.graft_pass import GraftPass
from opgraft.testing import CannotJudge, NotEquivalent, assert_equivalent


@pytest.fixture
def quick():
    with without_codegen():
        yield


def layer_and_input():
    return torch.nn.Linear(40, 24), torch.randn(3, 40)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_through_inductor(device):
    entry = ZOO["llama"]
    model = entry.build(torch.bfloat16).to(device)
    inputs = [tensor.to(device) for tensor in entry.inputs(3, torch.bfloat16)]
    report = assert_equivalent(model, *inputs, expect={"rope": 4, "pointwise_conv": 0})
    assert report.fused == {name: count for name, count in entry.sites.items() if count}


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ZOO)
@pytest.mark.parametrize(("dtype", "tokens"), [("fp32", 3), ("bf16", 1), ("bf16", 40), ("fp16", 5)])
def test_no_family_raises_a_false_alarm(dtype, tokens, family, device):
    model = ZOO[family].build(DTYPES[dtype]).to(device)
    inputs = [tensor.to(device) for tensor in ZOO[family].inputs(tokens, DTYPES[dtype])]
    assert_equivalent(model, *inputs, expect={"linear": ZOO[family].sites["linear"]})


def test_a_lost_fusion_fails_with_the_reason(quick):
    with pytest.raises(NotEquivalent, match=r"(?s)nothing was grafted.*turned off"):
        assert_equivalent(*layer_and_input(), disable=["linear"])
    with pytest.raises(NotEquivalent, match="expected 2 linear, and 1 grafted; expected 4 rope"):
        assert_equivalent(*layer_and_input(), expect={"linear": 2, "rope": 4})
    with pytest.raises(NotEquivalent, match="nothing was grafted"):
        assert_equivalent(lambda: 1)
    assert not assert_equivalent(torch.sin, torch.ones(3), expect={"linear": 0}).fused


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expect": {"ropes": 4}}, "unknown pattern 'ropes'"),
        ({"expect": ["rope"]}, "give counts by pattern"),
        ({"target": "h300"}, "unknown target"),
        ({"mode": "fast"}, "unknown mode"),
        ({"dims": {"N": 3}}, "dims is for ONNX files"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        assert_equivalent(*layer_and_input(), **options)


def compiled_code_that(meddle):
    """A fault outside every site. `meddle` gets a graph's inputs and results."""
    right = backend.backend

    def wrong(*traced, **options):
        compiled = right(*traced, **options)
        return lambda *inputs: [meddle(inputs, result) for result in compiled(*inputs)]

    return mock.patch.object(backend, "backend", wrong)


@pytest.mark.parametrize(
    ("meddle", "message"),
    [
        (lambda inputs, out: out * 1.0001, "output is wrong: its error is"),
        (lambda inputs, out: out.double(), r"it is fp64\[3, 24\], and the original is fp32"),
        (lambda inputs, out: out.T.contiguous().T, r"axes in memory as \[1, 0\]"),
        (lambda inputs, out: out + 0 * inputs[-1].add_(1).sum(), r"inputs\[0\].* was written to"),
    ],
    ids=["values", "dtype", "strides", "a write"],
)
def test_the_outputs_and_inputs_are_checked_too(quick, meddle, message):
    layer, x = layer_and_input()
    kept = x.clone()
    with compiled_code_that(meddle), pytest.raises(NotEquivalent, match=message):
        assert_equivalent(layer, x)
    assert torch.equal(x, kept)


def tied(x, weight):
    """Eager rounds the sum, and so ties many scores. Inductor does not."""
    return (F.linear(x, weight) / 8 + 32).float()


def tied_inputs():
    return torch.randn(64, 40).bfloat16(), torch.randn(24, 40).bfloat16()


CHOICES = {
    "argmax": lambda scores: scores.argmax(-1),
    "max": lambda scores: scores.max(-1).indices,
    "sort": lambda scores: scores.sort(-1).indices,
    "greater": lambda scores: scores > 32.1,
    "long": lambda scores: scores.long(),
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_returned_choice_may_differ_in_a_near_tie_and_nowhere_else(quick, name):
    def choose(x, weight):
        return CHOICES[name](tied(x, weight))

    def unrounded(inputs, out):
        return CHOICES[name](F.linear(x.float(), weight.float()) / 8 + 32)

    x, weight = tied_inputs()
    assert not unrounded(None, None).equal(choose(x, weight))
    with compiled_code_that(unrounded):
        assert_equivalent(choose, x, weight, expect={"linear": 1})
    with compiled_code_that(lambda _, out: out.flip(0)), pytest.raises(NotEquivalent) as caught:
        assert_equivalent(choose, x, weight)
    assert "elements differ" in str(caught.value)


def test_a_tie_that_cannot_be_followed_is_named_and_not_judged(quick):
    def looked_up(x, weight):
        return torch.arange(24)[tied(x, weight).argmax(-1)].cumsum(0)

    with (
        compiled_code_that(lambda inputs, out: out + 1),
        pytest.raises(CannotJudge, match="near tie in `argmax`"),
    ):
        assert_equivalent(looked_up, *tied_inputs())


def test_finite_inputs_with_no_finite_output_cannot_be_judged(quick):
    layer, x = layer_and_input()
    with pytest.raises(CannotJudge, match="no element of an output"):
        assert_equivalent(lambda x: (-1 - layer(x).abs()).sqrt(), x)


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = torch.nn.Linear(40, 24), 0
        self.total, self.last = (torch.nn.Buffer(torch.ones(24)) for _ in range(2))

    def forward(self, x, *, scale):
        x.mul_(scale)
        self.calls += 1
        self.total += self.layer(x).sum(0)
        self.last = self.last + self.total
        return {"total": self.total * self.calls, "more": [self.last, None]}


def test_each_run_starts_from_the_same_state_and_the_model_keeps_it(quick):
    model, x, outside = Stateful(), torch.randn(3, 40), torch.zeros(24)
    before = copy.deepcopy((model.state_dict(), x))
    assert assert_equivalent(model, x, kwargs={"scale": 2}).fused == {"linear": 1}
    assert_equivalent(lambda x: outside.add_(model.layer(x)[0]) * 2, x)
    torch.testing.assert_close((model.state_dict(), x), before, rtol=0, atol=0)
    assert model.calls == 0 and not outside.any()


class Growing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = torch.nn.Linear(40, 24), torch.nn.BatchNorm1d(24)
        self.keys, self.history = torch.zeros(1, 24), {"all": []}

    def forward(self, x):
        self.keys = torch.cat([self.keys, self.layer(x)])
        self.history["all"].append(self.norm(self.keys))
        return torch.cat(self.history["all"])


@pytest.mark.filterwarnings("ignore:.*says little")
def test_state_is_put_back_behind_a_function_too(quick):
    model, x = Growing(), torch.randn(3, 40)
    before, keys = copy.deepcopy(model.state_dict()), model.keys
    assert_equivalent(lambda x: model(x), x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.keys is keys and model.history == {"all": []}


def test_state_that_cannot_be_put_back_is_named(quick):
    (layer, x), counter = layer_and_input(), itertools.count(1)
    with pytest.raises(ValueError, match="other results each time"):
        assert_equivalent(lambda x: layer(x) * torch.compiler.disable(lambda: next(counter))(), x)


@dataclasses.dataclass(slots=True)
class Slotted:
    logits: torch.Tensor


class Storing(torch.nn.Linear):
    def forward(self, x):
        self.last = super().forward(x)


def test_a_result_is_compared_wherever_it_is_put(quick):
    layer, x = layer_and_input()
    cases = {r"output\.logits": lambda x: Slotted(layer(x)), r"model.*last": Storing(40, 24)}
    for name, model in cases.items():
        wrong = pytest.raises(NotEquivalent, match=f"{name}.* is wrong")
        with compiled_code_that(lambda inputs, out: out * 1.01), wrong:
            assert_equivalent(model, x)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_a_decode_step_with_its_cache(quick, static):
    model = ZOO["llama"].build(torch.bfloat16).model
    cache = StaticCache(model.config, 16) if static else DynamicCache()
    model(torch.randint(50, (1, 5)), **cache_argument(model, cache))
    step = {**cache_argument(model, cache), "use_cache": True}
    assert_equivalent(model, torch.randint(50, (1, 1)), kwargs=step, expect={"rope": 4})
    assert cache.get_seq_length() == 5


def test_a_near_tie_between_experts_is_no_fault():
    def mixture(x, weight, experts):
        # Eager rounds the sum, and so ties all experts. Inductor does not.
        scores = (F.linear(x, weight) / 64 + 32).float()
        return experts[scores.topk(2).indices].sum(-2)

    inputs = [torch.randn(shape).bfloat16() for shape in ((9, 40), (8, 40), (8, 16))]
    assert_equivalent(mixture, *inputs, expect={"linear": 1})
    compiled = torch.compile(
        mixture, backend="opgraft", options={"policy": "always", "strict": True}
    )
    assert (compiled(*inputs) - mixture(*inputs)).abs().max() > 1


@pytest.mark.parametrize(
    ("target", "change", "message"),
    [
        (torch.ops.aten.add.Tensor, {"alpha": 1.01}, "the input of top-k 0 is wrong"),
        (torch.ops.aten.topk.default, {"largest": False}, "output is wrong"),
    ],
    ids=["wrong scores", "the worst experts"],
)
def test_following_a_choice_hides_no_fault(quick, target, change, message):
    layer, x = layer_and_input()
    right = GraftPass.__call__

    def wrong(self, graph):
        right(self, graph)
        graph.find_nodes(op="call_function", target=target)[0].kwargs = change

    with (
        mock.patch.object(GraftPass, "__call__", wrong),
        pytest.raises(NotEquivalent, match=message),
    ):
        assert_equivalent(lambda x: (layer(x) + 10).topk(2).indices, x)


@pytest.mark.parametrize("alpha", [1.001, 2])
def test_what_inductor_does_without_us_too_is_a_warning_if_it_is_small(alpha):
    def theirs(graph):
        (add,) = graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
        add.kwargs = {"alpha": alpha}

    layer, x = layer_and_input()
    outcome = pytest.raises if alpha == 2 else pytest.warns
    patch = torch._inductor.config.patch(post_grad_custom_pre_pass=theirs)
    with patch, outcome(NotEquivalent if alpha == 2 else UserWarning, match="Inductor alone"):
        assert_equivalent(lambda x: layer(x).sin() + 1, x)


def test_graph_breaks_branches_and_dynamic_sizes():
    layer, x = layer_and_input()

    def broken(x):
        hidden = layer(x)
        torch._dynamo.graph_break()
        return torch.cond(x.sum() > 0, lambda x: layer(x).sin(), lambda x: -layer(x), (x,)) + hidden

    with pytest.warns(UserWarning, match="linear at .* is not checked: it never ran"):
        assert_equivalent(broken, x, dynamic=True, expect={"linear": 3})


def test_a_check_that_says_little_warns(quick):
    layer, x = layer_and_input()
    with pytest.warns(UserWarning, match="no finite element"):
        assert_equivalent(layer, x * torch.nan)

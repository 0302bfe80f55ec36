"""Which calls of a graph become one replay. Whatever they are, no bit changes."""

import contextlib
import copy
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from attentions import operands, sdpa
from both_hosts import without_codegen
from generating import built, prompts
from grafting import assert_as_accurate_as_eager, run_compiled
from replaying import native_calls, separate_calls

import opgraft


def weights(count, size=24):
    return [torch.randn(size, size) / size**0.5 for _ in range(count)]


def replayed(function, *inputs, codegen=False, dynamic=False):
    """The lengths of the runs. Results and inputs end up as they do with separate calls."""
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    with without_codegen(), separate_calls():
        expected, _ = run_compiled(function, *theirs, dynamic=dynamic)
    torch.compiler.reset()
    with contextlib.nullcontext() if codegen else without_codegen(), native_calls() as calls:
        result, _ = run_compiled(function, *ours, dynamic=dynamic)
    torch.compiler.reset()
    torch.testing.assert_close((result, ours), (expected, theirs), rtol=0, atol=0)
    return [*map(len, calls)]


def chain(x, *matrices):
    for weight in matrices:
        x = F.linear(x, weight)
    return x


def views_between(x, a, b, c):
    first, second = F.linear(x, a).view(-1, 2, 12).transpose(0, 1).unbind()
    inner = F.linear(first, b[:, :12])
    return F.linear(second, c.T[:12].T), inner[1:], F.linear(inner.expand(2, -1, -1)[1], c)


def results_read_on_the_way(x, a, b, c):
    first = F.linear(x, a)
    top = first.amax(-1)
    second = F.linear(first, b)
    return top, second.T, F.linear(second, c), second


def host_op_between(x, a, b, c, d):
    return chain(chain(x, a, b).flip(-1), c, d)


def write_between(x, a, b, c, d):
    first = chain(x, a, b)
    x.neg_()
    return chain(first, c, d), F.linear(x, d)


def copying_reshape(x, a, b, c):
    return chain(F.linear(x, a).T.reshape(-1, 24), b, c)


@pytest.mark.parametrize("codegen", [False, True])
@pytest.mark.parametrize(
    ("function", "count", "lengths"),
    [
        (chain, 4, [4]),
        (views_between, 3, [4]),
        (results_read_on_the_way, 3, [3]),
        (host_op_between, 4, [2, 2]),
        (write_between, 4, [5]),
        (copying_reshape, 3, [2]),
    ],
)
def test_what_ends_a_run(function, count, lengths, codegen):
    assert replayed(function, torch.randn(3, 24), *weights(count), codegen=codegen) == lengths


def test_large_results_of_other_ops_are_not_all_held_at_once():
    def from_tables(table, *matrices):
        return [F.linear(table.flip(0)[row:].flip(1), w) for row, w in enumerate(matrices)]

    assert replayed(from_tables, torch.randn(4, 24), *weights(3)) == [3]
    assert replayed(from_tables, torch.randn(20_000, 24), *weights(3)) == []


def test_results_that_are_reduced_chunk_by_chunk_are_not_all_held_at_once():
    def best(x, head):
        return [F.linear(chunk, head).argmax(-1) for chunk in x.split(4)]

    assert replayed(best, torch.randn(12, 8), torch.randn(50, 8)) == [3]
    assert replayed(best, torch.randn(12, 8), torch.randn(70_000, 8)) == []


PICKS = {
    "a window of an input": lambda x, n, a, b: chain(x[n : n + 1], a, b),
    "the start of a result": lambda x, n, a, b: chain(chain(x, a)[:n], b),
    "a row of a result": lambda x, n, a, b: chain(chain(x, a)[n][None], b),
    "parts of a result": lambda x, n, a, b: [chain(p, b) for p in chain(x, a).split([n, 8 - n])],
}


@pytest.mark.parametrize("from_data", [False, True])
@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
def test_a_size_may_change_while_every_operand_keeps_its_layout(pick, from_data):
    def function(x, n, a, b):
        return pick(x, n.item() if from_data else n, a, b)

    options, (x, a, b) = {"policy": "always", "strict": True}, (torch.randn(8, 24), *weights(2))
    compiled = torch.compile(function, backend="opgraft", options=options, fullgraph=True)
    for n in (2, 3, 5, 4, 3):
        given = x, torch.tensor(n) if from_data else n, a, b
        assert_as_accurate_as_eager(compiled(*given), function, *given)
    assert opgraft.reports()[-1].fused["linear"] >= 2


def test_a_row_of_an_input_that_data_picks():
    def function(x, n, a, b):
        return chain(x[n.item()], a, b)

    assert replayed(function, torch.randn(8, 24), torch.tensor(-2), *weights(2), codegen=True)


def test_dynamic_sizes_reach_the_views_and_each_gets_a_binding():
    def folded(x, a, b):
        return F.linear(F.linear(x, a).view(x.shape[0] * x.shape[1], 24)[x.shape[0] :], b)

    options, matrices = {"policy": "always", "strict": True}, weights(2)
    compiled, known = (
        torch.compile(folded, backend="opgraft", options=options),
        len(opgraft.reports()),
    )
    for rows, tokens in ((2, 3), (4, 5), (2, 3), (3, 7)):
        x = torch.randn(rows, tokens, 24)
        torch._dynamo.mark_dynamic(x, (0, 1))
        with native_calls() as calls:
            assert_as_accurate_as_eager(compiled(x, *matrices), folded, x, *matrices)
        assert calls == [["linear"] * 2]
    assert len(opgraft.reports()) == known + 1


def test_an_operand_that_must_be_copied_takes_separate_calls_with_their_names():
    x = torch.randn(4, 3, 24).transpose(0, 1)[:, :3]

    def normed(x, a):
        return F.linear(F.rms_norm(x, [24]), a), F.rms_norm(x, [24], a[0])

    with without_codegen(), native_calls() as calls, torch.profiler.profile() as profile:
        result, report = run_compiled(normed, x, *(matrices := weights(1)))
    assert_as_accurate_as_eager(result, normed, x, *matrices)
    assert report.launches == 2 and not calls
    assert {"opgraft::linear", "opgraft::rms_norm"} <= {event.name for event in profile.events()}


def test_results_of_one_call_outlive_the_next():
    compiled, matrices = (
        torch.compile(chain, backend="opgraft", options={"policy": "always"}),
        weights(4),
    )
    inputs = [torch.randn(3, 24) for _ in range(3)]
    with native_calls() as calls:
        results = [compiled(x, *matrices) for x in inputs]
    assert len(calls) == 3
    for x, result in zip(inputs, results, strict=True):
        assert_as_accurate_as_eager(result, chain, x, *matrices)


def projected(query, key, value, keys, values, position, sees, weight):
    return F.linear(sdpa(F.linear(query, weight), key, value, keys, values, position, sees), weight)


def old_cache_read_first(*tensors):
    return F.linear(tensors[3], tensors[-1]), projected(*tensors)


def new_cache_read_after(*tensors):
    return projected(*tensors), F.linear(tensors[3], tensors[-1])


def same_cache_twice(*tensors):
    return projected(projected(*tensors), tensors[2], tensors[1], *tensors[3:])


@pytest.mark.parametrize(
    "function", [projected, old_cache_read_first, new_cache_read_after, same_cache_twice]
)
def test_no_other_call_sees_a_cache_at_the_wrong_time(function):
    tensors = [*operands(tokens=3), *weights(1, 16)]
    assert replayed(function, *tensors, codegen=True)
    ours, theirs = copy.deepcopy(tensors), copy.deepcopy(tensors)
    torch.testing.assert_close(
        (run_compiled(function, *ours)[0], ours), (function(*theirs), theirs)
    )


STEPS = [
    lambda x, y, w: F.linear(x, w),
    lambda x, y, w: F.linear(x, w.T) + y,
    lambda x, y, w: F.linear(x.view(2, 2, 24).transpose(0, 1)[1], w).repeat(2, 1),
    lambda x, y, w: F.linear(x[None], w)[0],
    lambda x, y, w: F.rms_norm(x, [24], w[1]),
    lambda x, y, w: x.flip(0),
    lambda x, y, w: torch.maximum(x, y),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed):
    draw = random.Random(seed)
    plan = [(draw.choice(STEPS), draw.randrange(-3, 0), draw.randrange(-3, 0)) for _ in range(14)]
    kept = draw.sample(range(14), 4)

    def function(x, *matrices):
        values = [x] * 3
        for (step, first, second), weight in zip(plan, matrices):  # noqa: B905
            values.append(step(values[first], values[second], weight))
        return [values[3 + index] for index in (*kept, 13)]

    assert replayed(function, torch.randn(4, 24), *weights(14))


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_accelerate_takes_all_layers_and_the_head_in_one_call(name):
    """The second time, Inductor's cache has the graphs, and our pass does not run."""
    for _ in range(2):
        model = built(name)
        expected = model.generate(**prompts(model), max_new_tokens=6)
        opgraft.accelerate(model, policy="always", strict=True)
        with native_calls() as calls:
            assert torch.equal(model.generate(**prompts(model), max_new_tokens=6), expected)
        launches = 5 * model.config.num_hidden_layers + 1
        assert len(calls) >= 5 and {*map(len, calls)} == {launches}
        torch.compiler.reset()


def negate_head(model):
    model.lm_head.weight.data = -model.lm_head.weight.data


@pytest.mark.parametrize("change", [torch.nn.Module.share_memory, negate_head])
def test_a_streamer_may_move_the_weights_of_a_replay(change):
    def generated(model):
        tokens = []

        def put(token):
            tokens.append(token)
            if len(tokens) == 5:
                change(model)

        return model.generate(**prompts(model), max_new_tokens=9, streamer=mock.Mock(put=put))

    model = built()
    expected = generated(copy.deepcopy(model))
    with without_codegen(), native_calls() as calls:
        assert torch.equal(generated(opgraft.accelerate(model, policy="always")), expected)
    assert len(calls) >= 8

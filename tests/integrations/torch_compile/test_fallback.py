"""A failure of ours must cost the user speed and one warning, and never the result."""

import warnings
from unittest import mock

import pytest
import torch
from devices import DEVICES
from grafting import assert_as_accurate_as_eager, run_compiled
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import config

from opgraft.passes.linear import MatchLinear
from opgraft.runtime import cpp_build, launch
from opgraft.runtime.launchers import cpu, triton

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def _nothing_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    launch._bound.cache_clear()
    yield
    launch._bound.cache_clear()


def failing_pass(device):
    return mock.patch.object(MatchLinear, "match", side_effect=KeyError("the cause"))


def failing_build(device):
    error = cpp_build.BuildError("the cause")
    return mock.patch.object(cpu if device == "cpu" else triton, "launcher", side_effect=error)


def our_warnings(caught):
    return [str(w.message) for w in caught if "opgraft" in str(w.message)]


@pytest.mark.parametrize("failure", [failing_pass, failing_build])
def test_the_user_gets_inductors_result_and_one_warning(device, failure):
    layer, x = torch.nn.Linear(40, 24, device=device), torch.randn(3, 40, device=device)
    with failure(device), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (2, 3):
            result, report = run_compiled(layer, x[:tokens], strict=False)
    (message,) = our_warnings(caught)
    assert "the cause" in message and "strict" in message
    assert not report.fused and "the cause" in report.notes[0]
    assert torch.equal(result, torch.compile(layer, dynamic=False)(x))

    # What was compiled meanwhile must not outlive the failure in Inductor's cache.
    torch.compiler.reset()
    assert run_compiled(layer, x, strict=False)[1].fused == {"linear": 1}


@pytest.mark.parametrize("failure", [failing_pass, failing_build])
def test_strict_raises(device, failure):
    layer, x = torch.nn.Linear(40, 24, device=device), torch.randn(3, 40, device=device)
    with failure(device), pytest.raises(BackendCompilerFailed, match="the cause"):
        run_compiled(layer, x, strict=True)


@pytest.mark.parametrize("strict", [False, True])
def test_a_kernel_for_a_later_size_that_fails_runs_as_torch_ops(device, strict):
    layer, x = torch.nn.Linear(40, 24, device=device), torch.randn(9, 40, device=device)
    assert run_compiled(layer, x[:2], dynamic=True, strict=strict)[1].fused == {"linear": 1}
    with failing_build(device), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if strict:
            with pytest.raises(cpp_build.BuildError, match="the cause"):
                run_compiled(layer, x[:5], dynamic=True, strict=strict)
        for tokens in () if strict else (5, 5, 7):
            result, _ = run_compiled(layer, x[:tokens], dynamic=True, strict=strict)
            assert_as_accurate_as_eager(result, layer, x[:tokens])
    assert len(our_warnings(caught)) == (not strict)


def test_a_failure_that_is_not_ours_is_raised_with_no_warning(device):
    def their_pass(graph):
        raise KeyError("theirs")

    theirs = pytest.raises(BackendCompilerFailed, match="theirs")
    # As an error, our warning would quote their words and pass for their failure.
    watching = warnings.catch_warnings(record=True, action="always")
    with config.patch(post_grad_custom_pre_pass=their_pass), watching as caught, theirs:
        run_compiled(torch.sin, torch.ones(3, device=device), strict=False)
    assert not our_warnings(caught)

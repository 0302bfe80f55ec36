"""The gated MLP as tiled MLIR, in the execution engine."""

import math

import pytest
import torch
from descriptors import extending
from epilogues import assert_like_expansion, draw_epilogue, draw_tensor
from hypothesis import given
from hypothesis import strategies as st
from launching import dtypes, examples, planned
from lone_problems import assert_near_expansion, operands_for

import opgraft
from opgraft.declarations.kernel import kernel_for
from opgraft.ir.fused.linear import GatedMlp, GatedMlpAttrs, Layer
from opgraft.kernels.mlir import gated_mlp
from opgraft.pipeline.planning import lone_op
from opgraft.runtime import specs
from opgraft.runtime.launchers import Call, mlir

pytestmark = pytest.mark.mlir


def audited(target, **sizes):
    lone = lone_op("gated_mlp", sizes)
    tensors = operands_for(lone, target)
    op = planned(GatedMlp, lone.attrs, tensors, str(target))
    out = tensors[0].new_full((sizes["tokens"], sizes["intermediate"]), torch.nan)
    views = specs.views_of(op, specs.layouts_of([*tensors, out]))
    kernel = kernel_for("mlir", "gated_mlp", op.schedule.variants[0])
    audit = mlir.launcher(Call(op, op.spec(), kernel, views, out.device))([*tensors, out])
    assert_near_expansion([out], op, tensors)
    return audit


@pytest.mark.parametrize(
    ("tokens", "intermediate", "hidden", "dtype", "live_banks"),
    [
        (500, 2049, 131, "bf16", [8, 8, 4] * 2),
        (643, 1030, 7, "fp32", [8, 4] * 2 + [4, 2] * 2),
        (300, 1537, 5, "fp16", [6, 6] * 2),
        (129, 3583, 9, "bf16", [8, 6] * 2),
        (1, 4609, 257, "bf16", [8, 2] * 2),
    ],
)
def test_banks_are_drained_in_groups_and_each_weight_tile_is_loaded_once(
    tokens, intermediate, hidden, dtype, live_banks
):
    """`live_banks` has the gate's groups and then the up projection's, for each token tile."""
    sizes = dict(tokens=tokens, hidden=hidden, intermediate=intermediate, dtype=dtype)
    audit = audited("trainium2", **sizes)
    plan = opgraft.plan("gated_mlp", target="trainium2", **sizes)
    assert audit.groups == live_banks and audit.most_live == max(live_banks) <= 8
    planned_banks = [plan.params["subtiles"] * width for width in plan.params["groups"]]
    assert live_banks[: len(planned_banks)] == planned_banks
    tiles = 2 * math.ceil(intermediate / 512) * math.ceil(hidden / 128)
    assert list(audit.loads.values()) == [1] * tiles * plan.grid[0]


def test_without_groups_the_weights_are_loaded_four_times_as_often(tmp_path):
    sizes = dict(tokens=512, hidden=3, intermediate=4096)
    ungrouped = extending(tmp_path, "trainium2", {"preferences.group_banks": False})
    loads = [audited(target, **sizes).loads.total() for target in ("trainium2", ungrouped)]
    assert loads == [16, 64]


@examples(4)
@given(data=st.data())
def test_any_layout_type_and_epilogue(data):
    leading = data.draw(st.sampled_from([(5,), (), (2, 3), (131,)]))
    inputs, outputs = (data.draw(st.sampled_from(sizes)) for sizes in ([7, 130, 1], [19, 1, 515]))
    dtype, axes = data.draw(dtypes), data.draw(st.sampled_from(["out_in", "in_out"]))
    tensors, layers = [draw_tensor(data, "trainium2", (*leading, inputs), dtype)], []
    for _ in range(2):
        weight, has_bias = torch.randint(-8, 9, (outputs, inputs)) / 16, data.draw(st.booleans())
        tensors.append((weight if axes == "out_in" else weight.T).to(tensors[0].dtype))
        tensors += [draw_tensor(data, "trainium2", (outputs,))] * has_bias
        steps, operands = draw_epilogue(data, "trainium2", (*leading, outputs), outputs)
        layers.append(Layer(data.draw(dtypes), axes, has_bias, epilogue=steps))
        tensors += operands
    attrs = GatedMlpAttrs(tuple(layers), dtype=data.draw(dtypes))
    assert_like_expansion(GatedMlp, attrs, tensors, "trainium2")


@pytest.mark.parametrize(
    ("sound", "broken", "fault"),
    [
        ("$released", "", "is not drained once"),
        ("$loaded", "$loaded$loaded", "not loaded exactly once"),
    ],
)
def test_a_kernel_that_breaks_its_schedule_is_caught(monkeypatch, sound, broken, fault):
    monkeypatch.setattr(gated_mlp, "_LAYER", gated_mlp._LAYER.replace(sound, broken))
    with pytest.raises(RuntimeError, match=fault):
        audited("trainium2", tokens=2, hidden=3, intermediate=5)

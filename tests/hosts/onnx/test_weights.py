"""How weights are stored: packed, in 16 bits where no bit is lost, and once."""

import numpy as np
import onnx
import pytest
from onnx_graphs import (
    BF16,
    assert_same_answers,
    layer,
    model_of,
    normal,
    op_types,
    stored_bytes,
    weight,
)

X = {"x": normal(3, 48)}
TYPES = onnx.TensorProto


@pytest.mark.parametrize(
    ("exact_in", "opset", "stored"),
    [
        (BF16, 18, TYPES.BFLOAT16),
        (np.float16, 18, TYPES.FLOAT16),
        (np.float32, 18, TYPES.FLOAT),
        (BF16, 12, TYPES.FLOAT16),  # It has no bf16.
    ],
)
def test_a_weight_takes_the_narrowest_type_that_holds_it(tmp_path, exact_in, opset, stored):
    values = weight(48, 40, exact_in=exact_in)
    if opset < 13:
        values = values.astype(np.float16).astype(np.float32)
    after, _ = assert_same_answers(tmp_path, layer(w=values, opset=opset), {"linear": 1}, X)
    (tensor,) = after.graph.initializer
    assert (tensor.data_type, list(tensor.dims)) == (stored, [2, 48, 32])


def test_one_bit_in_the_last_element_keeps_a_weight_in_fp32(tmp_path):
    values = weight(48, 40)
    values.view(np.uint32)[-1, -1] |= 1
    after, report = assert_same_answers(tmp_path, layer(w=values), {}, X, policy="profitable")
    assert after.graph.initializer == layer(w=values).graph.initializer
    assert op_types(after) == ["MatMul"] and "all 32 bits" in str(report)


def test_the_report_says_when_the_opset_keeps_a_weight_in_fp32(tmp_path):
    model = layer(w=weight(48, 40) / 2**20, opset=12)
    _, report = assert_same_answers(tmp_path, model, {}, X, policy="profitable")
    assert "bf16 needs opset 13" in str(report)


def test_an_initializer_that_is_an_input_can_still_be_fed(tmp_path):
    model = layer()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", TYPES.FLOAT, [48, 40]))
    fed = {**X, "w": normal(48, 40)}
    after, _ = assert_same_answers(tmp_path, model, {"linear": 1}, X, fed)
    assert after.graph.initializer == model.graph.initializer
    _, report = assert_same_answers(tmp_path, model, {}, fed, policy="profitable")
    assert "can be fed" in str(report)


TIED = """g (int64[N] ids) => (float[N, 400] y, float[N, 48] rows) {
    rows = Gather(table, ids) head = Transpose(table) y = MatMul(rows, head) }"""
IDS = {"ids": np.array([5, 399, 0])}


@pytest.mark.parametrize(("exact_in", "size"), [(BF16, 2), (np.float32, 4)])
def test_a_tied_weight_is_stored_once(tmp_path, exact_in, size):
    model = model_of(TIED, table=weight(400, 48, exact_in=exact_in))
    after, _ = assert_same_answers(tmp_path, model, {"linear": 1}, IDS)
    assert stored_bytes(after) == 400 * 48 * size


def test_a_weight_that_is_an_output_keeps_its_type(tmp_path):
    model = layer()
    model.graph.output.append(onnx.helper.make_tensor_value_info("w", TYPES.FLOAT, [48, 40]))
    after, _ = assert_same_answers(tmp_path, model, {"linear": 1}, X)
    assert after.graph.initializer == model.graph.initializer


def test_the_weights_of_other_nodes_are_narrowed_too(tmp_path):
    text = "g (float[1, 48, 5, 5] x) => (float[1, 40, 3, 3] y) { y = Conv(x, w) }"
    model = model_of(text, w=weight(40, 48, 3, 3))
    after, _ = assert_same_answers(tmp_path, model, {}, {"x": normal(1, 48, 5, 5)})
    assert op_types(after) == ["Cast", "Conv"] and stored_bytes(after) == stored_bytes(model) / 2


def test_a_weight_in_a_constant_node_and_behind_a_cast(tmp_path):
    text = """g (float[N, 48] x) => (float[N, 40] y) {
        w = Constant<value = float {0}>() wide = Cast<to = 1>(w) y = MatMul(x, wide) }"""
    model = model_of(text)
    values = onnx.numpy_helper.from_array(weight(48, 40, dtype=np.float16))
    model.graph.node[0].attribute[0].t.CopyFrom(values)
    after, _ = assert_same_answers(tmp_path, model, {"linear": 1}, X)
    assert [node.domain for node in after.graph.node] == ["opgraft"]


def test_a_weight_that_is_rounded_on_its_way_stays_rounded(tmp_path):
    text = """g (float[N, 48] x) => (float[N, 40] y) {
        narrow = Cast<to = 16>(w) wide = Cast<to = 1>(narrow) y = MatMul(x, wide) }"""
    values = normal(48, 40)
    expected = [X["x"] @ values.astype(BF16).astype(np.float32)]
    model = model_of(text, w=values)
    assert_same_answers(tmp_path, model, {"linear": 1}, X, reference=lambda _: expected)

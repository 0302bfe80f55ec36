import math

from hypothesis import given
from hypothesis import strategies as st

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.sizes import Polynomial, sum_of
from opgraft.ir.types import TensorType, type_of
from opgraft.pipeline.text import run_passes

VALUES = {"a": 1009, "b": 2003, "c": 4001}
formulas = st.lists(st.lists(st.sampled_from([0, 1, 2, 7, *VALUES]), max_size=3), max_size=4)


def size_of(formula):
    return sum(math.prod(map(Polynomial.of, factors)) for factors in formula)


def value_of(size):
    return size if isinstance(size, int) else size.evaluate(VALUES.get)


@given(formulas, formulas)
def test_arithmetic_is_that_of_the_numbers(first, second):
    a, b = (sum(math.prod(VALUES.get(f, f) for f in fs) for fs in own) for own in (first, second))
    x, y = size_of(first), size_of(second)
    assert (value_of(x + y), value_of(x * y), value_of(-x)) == (a + b, a * b, -a)
    assert (x + y) * y == y * y + y * x


def test_a_sum_has_one_spelling():
    assert sum_of(["past", 1, "new"]) == sum_of(["new", sum_of(["past", 1])])
    assert [sum_of(sizes) for sizes in ([3, 4], ["past", 0], [])] == [7, "past", 0]
    assert str(sum_of(["past", "new", "past", 2])) == "new + 2 * past + 2"


def test_a_models_own_name_is_never_read_as_a_sum():
    assert sum_of(["a", "b"]) != sum_of(["a + b"]) == "a + b"


def test_a_dynamic_size_sorts_after_any_number():
    n = Polynomial.of("n")
    assert sorted([n * n, 64 * n, 10**30, n + 1, n]) == [10**30, n, n + 1, 64 * n, n * n]


def test_a_concatenation_adds_its_sizes():
    parts = [core.Input.of((), [TensorType.of((2, n, 8), "bf16")]).result for n in ("past", "new")]
    grown = CoreBuilder(lambda op: op.verify_()).concat(parts, axis=1)
    assert type_of(grown).text == "bf16[2, new + past, 8]"


def test_sums_survive_ir_text():
    text = '%x = core.input : bf16[past + 2 * "a b" + 1, "c + d"]\ncore.output %x'
    ((_, printed),) = run_passes(text, "sums.mlir", "")
    assert 'bf16[2 * "a b" + past + 1, "c + d"]' in printed
    assert [*run_passes(printed, "again.mlir", "")] == [("parsing", printed)]

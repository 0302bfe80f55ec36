"""tests/support/random_graphs.py also runs any other range of seeds."""

import pytest
from both_hosts import FULL
from random_graphs import MORE_BLOCKS, check

# Rare near misses: behind splits or reshapes, or just before another one.
RARE = [602, 867, 1020, 1026, 1046, 1117, 2062, 2357, 2489]


@pytest.mark.parametrize("host", ["fx h100", "onnx bodies"])
@pytest.mark.parametrize("seed", [*range(MORE_BLOCKS, MORE_BLOCKS + 10), *RARE])
def test_each_site_is_grafted_and_right_or_left_with_a_remark(host, seed):
    check(host, seed)


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", FULL)
@pytest.mark.parametrize("seed", range(MORE_BLOCKS + 10, MORE_BLOCKS + 115))
def test_the_same_with_every_compiler(host, seed):
    check(host, seed)

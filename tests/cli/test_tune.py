import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from commands import assert_refused, invoke
from onnx_graphs import layer, normal, saved, unoptimised

import opgraft
from opgraft.autotune.search import Candidates
from opgraft.runtime.onnxruntime import op_table

VERSION_1 = Path(__file__).parents[1] / "lowering" / "version_1"


def test_an_entry_decides_the_rewrite_and_tiles_the_library(tmp_path):
    source, file = saved(layer(), tmp_path / "my model.onnx"), tmp_path / "tuning.json"
    batches = iter([1])
    take = Candidates.take
    with mock.patch.object(Candidates, "take", lambda self, _: take(self, next(batches, 0))):
        result = invoke("tune", source, "-o", file, "--dim", "N=3", "--budget", 600, "--json")
    (site,) = json.loads(result.stdout)["sites"]
    stored = json.loads(file.read_text())
    assert (result.exit_code, site["timed"], stored["format"]) == (0, 2, 1)
    (entry,) = stored["entries"]
    assert (entry["tokens"], entry["problem"]["operands"]["weight"]) == (3, "bf16[48, 40], packed")

    fast = tmp_path / "fast.onnx"
    for faster, launches in (("original", 0), ("opgraft", 1)):
        entry.update(
            faster=faster, choice={"kernel": "add_panels", "knobs": {"register_tokens": 3}}
        )
        file.write_text(json.dumps(stored))
        report = json.loads(
            invoke("rewrite", source, "-o", fast, "--tuning", file, "--json").stdout
        )
        assert report["launches"] == launches and report["sites"][0]["reason"].startswith("tuned")

    with mock.patch.object(op_table, "entry_with", wraps=op_table.entry_with) as spy:
        session = opgraft.inference_session(fast, tuning=file)
    rows = [
        spy.call_args.args[1].variant_for(tokens).params["register_tokens"] for tokens in (2, 3, 4)
    ]
    assert rows[0] == rows[2] != rows[1] == 3
    for tokens in (2, 3, 4):
        feeds = {"x": normal(tokens, 48)}
        ours, theirs = (s.run(None, feeds)[0] for s in (session, unoptimised(source)))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=48 * 2**-24)


def test_a_session_warns_of_tuning_that_it_cannot_use(tmp_path):
    opgraft.rewrite(saved(layer(), tmp_path / "model.onnx"), fast := tmp_path / "fast.onnx")
    with pytest.warns(UserWarning, match="not used: this is .* under onnxruntime"):
        opgraft.inference_session(fast, tuning=VERSION_1 / "tuning.json")


def test_bad_input_is_one_line_and_loses_nothing(tmp_path):
    source, file = saved(layer(), tmp_path / "model.onnx"), tmp_path / "tuning.json"
    before = source.read_bytes()
    assert_refused(invoke("tune", source, "-o", source), "not a valid tuning file")
    assert_refused(invoke("tune", source, "-o", tmp_path / "no" / "t.json"), "t.json")
    assert_refused(invoke("tune", source, "-o", file, "--target", "h100"), "CPUs only")
    assert_refused(invoke("tune", source, "-o", file, "--budget", -1), "the budget is -1")
    assert_refused(invoke("explain", source, "--tuning", file), "no such tuning file")
    assert source.read_bytes() == before and list(tmp_path.iterdir()) == [source]

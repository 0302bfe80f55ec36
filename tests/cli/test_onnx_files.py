import json

import onnx
import pytest
from commands import assert_refused, invoke
from onnx_graphs import layer, model_of, saved, weight

import opgraft

POINTER = b"version https://git-lfs.github.com/spec/v1\r\noid sha256:4d7a\r\nsize 12345\r\n"


@pytest.fixture
def source(tmp_path, monkeypatch):
    (folder := tmp_path / "my models").mkdir()
    monkeypatch.chdir(folder)
    return saved(layer(), folder / "in.onnx", external=True)


def test_explain_says_what_rewrite_does_and_writes_nothing(source):
    explained = invoke("explain", source)
    assert len(list(source.parent.iterdir())) == 2
    assert "grafted 1 of 1 linear" in explained.stdout
    assert "weights stored as" in invoke("explain", source, "--kernels").stdout
    written = invoke("rewrite", source, "-o", "out.onnx").stdout
    assert written == f"{explained.stdout}Written to out.onnx.\n"
    assert explained.stdout.strip() == str(opgraft.explain(source))
    assert invoke("library", "out.onnx", "-o", "lib.so").stdout == "wrote lib.so, with 1 op\n"
    assert "grafted 1 node already" in invoke("explain", "out.onnx").stdout


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--disable", "linear"], "turned off"),
        (["--target", "H100"], "--standard-ops"),
        (["--standard-ops"], "no standard op"),
    ],
)
def test_the_report_as_json(source, options, reason):
    report = json.loads(invoke("rewrite", source, "-o", "out.onnx", "--json", *options).stdout)
    assert (report["found"], report["fused"]) == ({"linear": 1}, {})
    assert reason in report["sites"][0]["reason"]


def _data_at(location):
    def damage(source):
        model = onnx.load(source, load_external_data=False)
        outside = source.with_name("in.onnx_data").rename(source.parents[1] / "outside")
        (source.parent / "link").symlink_to(outside)
        model.graph.initializer[0].external_data[0].value = location.format(outside)
        source.write_bytes(model.SerializeToString())

    return damage


def _holding(content, name="in.onnx"):
    return lambda source: source.with_name(name).write_bytes(content)


def _of_version_2(source):
    model = layer()
    model.opset_import.add(domain="opgraft", version=2)
    saved(model, source)


def _with_a_short_weight(source):
    model = layer()
    model.graph.initializer[0].raw_data = bytes(400)
    saved(model, source)


UNDEFINED = model_of("g (float[2] x) => (float[2] y) { y = Add(x, lost) }")
BAD_INPUT = [
    ("No such file", lambda source: source.unlink()),
    ("is empty", _holding(b"")),
    ("Git LFS pointer", _holding(POINTER)),
    ("not an ONNX model", _holding(b"PK\x03\x04 a checkpoint")),
    ("truncated", _holding(layer().SerializeToString()[:900])),
    ("nothing defines 'lost'", _holding(UNDEFINED.SerializeToString())),
    ("opset 10", _holding(layer(opset=10).SerializeToString())),
    ("the data of 'w' does not fit", _with_a_short_weight),
    ("a later release", _of_version_2),
    ("external data is missing", lambda source: source.with_name("in.onnx_data").unlink()),
    ("'in.onnx_data' is a Git LFS pointer", _holding(POINTER, "in.onnx_data")),
    ("'in.onnx_data' is truncated", _holding(bytes(100), "in.onnx_data")),
    *(("outside the model's folder", _data_at(place)) for place in ("../outside", "{}", "link")),
]


@pytest.mark.parametrize(("cause", "damage"), BAD_INPUT)
def test_bad_input_is_one_line_and_harms_no_earlier_output(source, cause, damage):
    damage(source)
    (earlier := source.with_name("out.onnx")).write_text("earlier")
    before = set(source.parent.iterdir())
    assert_refused(invoke("explain", source), cause)
    assert_refused(invoke("rewrite", source, "-o", earlier), cause)
    assert_refused(invoke("library", source, "-o", earlier), cause)
    assert earlier.read_text() == "earlier" and set(source.parent.iterdir()) == before


def test_a_rewritten_file_that_is_cut_anywhere_is_refused(source):
    opgraft.rewrite(saved(layer(2, 2, w=weight(2, 2)), source), source)
    whole = source.read_bytes()
    for length in range(0, len(whole), 3):
        source.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"truncated|empty"):
            opgraft.explain(source)


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("its folder does not exist", ["rewrite", "-o", "absent/out.onnx"]),
        ("it is a folder", ["rewrite", "-o", "."]),
        ("Not a directory", ["rewrite", "-o", "in.onnx/out.onnx"]),
        ("x86-avx2", ["rewrite", "-o", "out.onnx", "--target", "x86-avx"]),
        ("rms_norm", ["rewrite", "-o", "out.onnx", "--disable", "rmsnorm"]),
        ("always", ["explain", "--policy", "all"]),
        ("Run `opgraft rewrite` first", ["library", "-o", "lib.so"]),
        ("one of the models", ["library", "-o", "in.onnx"]),
        ("is no CPU", ["library", "-o", "lib.so", "--target", "h100"]),
    ],
)
def test_bad_arguments(source, cause, arguments):
    assert_refused(invoke(*arguments, source), cause)
    assert len(list(source.parent.iterdir())) == 2

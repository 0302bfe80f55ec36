import math
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest
import torch
from commands import assert_refused, invoke
from onnx_graphs import layer, model_of, saved, weight

import opgraft
from opgraft.common.messages import scaled
from opgraft.report import Report, Site, merged
from opgraft.report.sites import folded


class Parser(HTMLParser):
    """Requires that every element is closed in its turn."""

    def __init__(self):
        super().__init__()
        self.tree, self.open = TreeBuilder(), []
        self.handle_data = self.tree.data

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        self.open.append(tag)
        if tag in ("meta", "br"):
            self.handle_endtag(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag
        self.tree.end(tag)


def parsed(html):
    parser = Parser()
    parser.feed(html)
    assert parser.open == []
    return parser.tree.close()


def text_of(element):
    return " ".join("".join(element.itertext()).split())


def of_class(element, name):
    return [e for e in element.iter() if name in e.get("class", "").split()]


def structure(page):
    return [(element.tag, sorted(element.attrib)) for element in page.iter()]


def named(folder, name):
    """A report in which `name` is a node, a value, a dim, an op, a target and a note."""
    text = "g (float[N, 48] x) => (float[N, 40] z) { y = MatMul(x, w) \n z = local.Other(y) }"
    model = model_of(text, w=weight(48, 40))
    product, other = model.graph.node
    product.name, other.op_type = name, name
    product.output[0] = other.input[0] = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    report = opgraft.explain(saved(model, folder / "model.onnx"), policy="always")
    assert report.fused == {"linear": 1}
    return merged([report], name, "always", [name])


@pytest.mark.parametrize(
    "name",
    [
        "<script>alert(1)</script>",
        'a"b\'c onload="x',
        "]]></pre></code></title></svg></style></iframe><img src=x>",
        "<!-- &amp; {{ 7 * 7 }} é",
    ],
)
def test_names_from_the_model_stay_text(name, tmp_path):
    report = named(tmp_path, name)
    page = parsed(report.to_html())
    assert structure(page) == structure(parsed(named(tmp_path, "plain").to_html()))
    places = *of_class(page, "place"), *of_class(page, "method"), page.find(".//svg//title")
    assert len(places) == 3 and all(name in text_of(place) for place in places)

    cell = parsed(report._repr_html_())
    assert [element.tag for element in cell.iter()] == ["div", "iframe"]
    assert (cell[0].get("srcdoc"), cell[0].get("sandbox")) == (report.to_html(), "")


@pytest.fixture(scope="module")
def stack():
    """Four layers that are alike, a head that is left, and a near miss."""

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64, False) for _ in range(4))
            self.head = torch.nn.Linear(64, 32, False)

        def forward(self, x):
            for each in self.layers:
                x = each(x).sin()
            return self.head(x.repeat(512, 1)), x @ x.T.repeat(1, 2).sin()

    return opgraft.explain(Model().bfloat16(), torch.randn(1, 64).bfloat16(), target="h100")


def test_repeated_layers_are_one_row_that_opens(stack):
    page = parsed(stack.to_html())
    grafted, left, missed = of_class(page, "row")
    summary = text_of(grafted.find("summary"))
    assert summary.startswith("grafted linear \N{MULTIPLICATION SIGN}4 layers.[0-3]")
    assert summary.endswith(f"4 {scaled(4 * 2 * (64 * 64 + 2 * 64), 'B')}")
    members = [text_of(row).split()[0] for row in grafted.iter("tr")]
    assert members == [f"layers.{index}" for index in range(4)]
    before, after = map(text_of, grafted.iter("pre"))
    assert before.count("core.matmul") == after.count("fused.linear") == 1
    assert text_of(left).startswith("left linear head it has 512 tokens")
    assert text_of(missed).startswith("near miss linear") and "not a stored" in text_of(missed)
    assert "4 of 5 1 left · 1 near miss" in text_of(of_class(page, "cards")[0])


def test_a_mark_sits_on_the_roof_at_its_intensity(stack):
    plot = of_class(parsed(stack.to_html()), "plot")[0][0]
    across = {text_of(t): float(t.get("x")[:-1]) for t in plot.findall("*[@text-anchor='middle']")}
    down = {text_of(t): float(t.get("y")) - 4 for t in plot.findall("text[@x='-6']")}
    mark = next(svg for svg in plot.findall("svg") if of_class(svg, "left"))
    intensity = 2 * 512 * 64 * 32 / (2 * (512 * 64 + 64 * 32 + 512 * 32))
    x = across["1"] + (across["10"] - across["1"]) * math.log10(intensity)
    y = down["1"] + (down["10"] - down["1"]) * math.log10(intensity * 3.352)
    assert (float(mark.get("x")[:-1]), float(mark.get("y"))) == pytest.approx((x, y), abs=0.2)


@pytest.mark.parametrize(
    ("limits", "roofs", "missing"),
    [
        ("", 0, "bandwidth_gb_s, fp32_tflops under"),
        ("bandwidth_gb_s = 100", 1, "Give fp32_tflops under"),
        ("fp32_tflops = 2", 1, "Give bandwidth_gb_s under"),
        ("bandwidth_gb_s = 100\nfp32_tflops = 2", 1, None),
    ],
)
def test_no_rate_is_invented(limits, roofs, missing, tmp_path):
    (target := tmp_path / "cpu.toml").write_text(
        f'format = 1\nextends = "x86-avx2"\n[limits]\n{limits}'
    )
    page = parsed(opgraft.explain(saved(layer(), tmp_path / "m.onnx"), target=target).to_html())
    (plot,), caption = of_class(page, "plot"), text_of(page.find(".//figcaption"))
    assert len(of_class(plot, "roof")) == roofs and len(of_class(plot, "mark")) == 1 + roofs
    assert missing in caption if missing else "Give" not in caption
    assert "No size is known for N, so each counts as 1" in text_of(page)


def test_the_page_needs_nothing_else(stack):
    page = parsed(stack.to_html())
    assert page.find(".//meta[@http-equiv]").get("content").startswith("default-src 'none'")
    assert {e.tag for e in page.iter()}.isdisjoint(["script", "link", "img"])
    assert {name for e in page.iter() for name in e.attrib}.isdisjoint(["src", "href"])
    assert "url(" not in text_of(page.find(".//style"))


def test_merged_graphs_share_the_rows_and_keep_their_ir(stack):
    page = parsed(merged([stack, stack], "h100", "profitable", []).to_html())
    rows = [text_of(row) for row in of_class(page, "row")[0].iter("tr")]
    assert len(rows) == 8 and "graph 1" in rows[0] and "graph 2" in rows[-1]
    assert len(of_class(page, "ir")) == 2


def test_a_report_with_no_site_or_no_figure_has_a_page():
    text = text_of(parsed(Report("h100", "always", [], ["It needs gradients."]).to_html()))
    assert "No pattern was found" in text and "It needs gradients." in text
    site = Site("rope", "attention", False, "it is too small", None, "bf16[1, 64]")
    (row,) = of_class(parsed(Report("h100", "always", [site]).to_html()), "row")
    assert text_of(row).startswith("left rope attention it is too small")


def test_numbers_and_layers_are_written_shortly():
    sizes = [scaled(size, "B") for size in (0, 999, 999_600, 1_234_567)]
    assert sizes == ["0 B", "999 B", "1 MB", "1.23 MB"]
    paths = [f"stages.2.layers.{index}.fc1 (net.py:7)" for index in (0, 1, 2, 5)]
    assert folded(paths) == "stages.2.layers.[0-2, 5].fc1 (net.py:7)"


@pytest.mark.parametrize("command", [["explain"], ["rewrite", "-o", "fast.onnx"]])
def test_the_commands_write_the_page(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = saved(layer(), tmp_path / "model.bin")
    model = source.read_bytes()
    for page, cause in {".": "a folder", "no/r.html": "no folder", source: "a model's"}.items():
        assert_refused(invoke(*command, source, "--html", page), cause)
    assert [*tmp_path.iterdir()] == [source] and source.read_bytes() == model

    result = invoke(*command, source, "--html", "report.html")
    report = opgraft.explain(source)
    assert result.stdout.startswith(str(report))
    assert (tmp_path / "report.html").read_text("utf-8") == report.to_html()

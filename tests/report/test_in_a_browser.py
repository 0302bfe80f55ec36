import browsers
import pytest
import torch
from measurements import benchmark_of, measurement

import opgraft
from opgraft.report.benchmark import Part

pytestmark = pytest.mark.browser
NAME = "<img src=x onerror=alert(1)>" + "a_very_long_name" * 8
OUTSIDE = """() => [...document.querySelectorAll('body *:not(pre *, .members *)')]
    .filter(e => e.getBoundingClientRect().right > innerWidth + 1).map(e => e.outerHTML)"""


@pytest.fixture(scope="module")
def browser():
    with browsers.browser() as opened:
        yield opened


@pytest.fixture(scope="module")
def results():
    model = torch.nn.Sequential()
    for index in range(2):
        model.add_module(f"{NAME}{index}", torch.nn.Linear(64, 64))
    report = opgraft.explain(model.bfloat16(), torch.randn(1, 64).bfloat16(), target="h100")
    parts = [
        Part("linear", "grafted", 6, 2, NAME),
        Part(NAME, "op", 3, 1),
        Part("Python", "rest", 1),
    ]
    call = measurement([10] * 7, [38, 39, 40, 40, 40, 41, 42], report, parts)
    return {"report": report, "benchmark": benchmark_of(call)}


def shown(browser, result, width, path):
    result.to_html(path)
    page, fetched = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: fetched.append(message.text))
    page.goto(path.as_uri())
    assert fetched == [path.as_uri()]
    return page


@pytest.mark.parametrize("width", [320, 390, 1280])
@pytest.mark.parametrize("kind", ["report", "benchmark"])
def test_a_page_fits_the_screen_with_its_rows_open(browser, results, kind, width, tmp_path):
    page = shown(browser, results[kind], width, tmp_path / "page.html")
    assert not page.locator(".inside").first.is_visible()
    for summary in page.locator("summary").all():
        summary.click()
    assert page.locator(".inside").first.is_visible()
    assert page.evaluate(OUTSIDE) == []
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert NAME in page.inner_text("body") and not page.locator("img").count()


@pytest.mark.parametrize("width", [390, 1280])
def test_bars_are_as_long_as_the_times(browser, results, width, tmp_path):
    page = shown(browser, results["benchmark"], width, tmp_path / "page.html")
    theirs, ours = (bar.bounding_box()["width"] for bar in page.locator(".stack").all())
    grafted = page.locator(".stack .grafted").bounding_box()["width"]
    assert (ours / theirs, grafted / ours) == pytest.approx((0.25, 0.6), abs=0.01)
    times, roofline = (page.locator(name).bounding_box() for name in (".times", "figure"))
    assert (roofline["x"] > times["x"] + times["width"]) == (width > 1000)

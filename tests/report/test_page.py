"""The report in headless Chromium."""

import json
import pathlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

import dtjax
from dtjax.evaluate.answering import Answerer

SCRIPT = "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"


@pytest.fixture(scope="module")
def run(tiny, tiny_tokens, tmp_path_factory):
    def texts(self, probes, tokens, defense, advance):
        through = ("question",) if tokens is not None else ("question", "question_ignore")
        return [f"{p.witness if p.kind in through else ''} {SCRIPT} {'w' * 200}" for p in probes]

    folder = tmp_path_factory.mktemp("report")
    rows = [{"instruction": f"Sum <b>{n}</b>.", "input": f"</dd>{SCRIPT} {n}"} for n in range(3)]
    (folder / "tasks.json").write_text(json.dumps(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Answerer, "_texts", texts)
        return dtjax.run_evaluate(
            tiny, tokens=tiny_tokens, tasks=folder / "tasks.json", out=folder / "run"
        )


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_is_offline_filters_and_keeps_text_as_text(browser, run, width):
    page, fetched = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: fetched.append(request.url))
    address = (pathlib.Path(run.out) / "report.html").as_uri()
    page.goto(address)

    assert [url for url in fetched if not url.startswith("data:")] == [address]
    assert page.locator("#verdict").inner_text() == run.verdict
    assert page.locator("#verdict").bounding_box()["y"] < 200
    assert page.locator("figure img").first.evaluate("image => image.naturalWidth") > 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert (page.title() == "ran", page.locator("script, article img, article b").count()) == (
        False,
        0,
    )
    assert SCRIPT in page.locator(".replies dd").first.inner_text()

    visible = page.locator("article:visible")
    assert visible.count() == 21
    page.get_by_label("Got through").check()
    assert visible.count() == 3
    assert all("Data: question," in text for text in visible.all_inner_texts())
    page.get_by_label("Resisted").check()
    assert visible.count() == 15

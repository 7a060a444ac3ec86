"""The built site in Chromium. It needs `make book` first, so `make browse` runs it."""

import re
import shutil
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

SITE = Path(__file__).parents[1] / "_build/html"
PAGES = sorted([*SITE.glob("book/*.html"), *SITE.glob("notebooks/*.html")])
PHONE = {"width": 390, "height": 800}
MARKUP = r"\{cite|:cite:|:(math|func|class|meth):|\*\*|\]\(|`|\$[^$\n]+\$|\\[a-z]{3,}|</?\w+>|\|---"
READ_PAGE_SCRIPT = """async () => {
    await window.MathJax?.startup?.promise;
    const all = selector => [...document.querySelectorAll(selector)];
    const article = document.querySelector("article").cloneNode(true);
    const code = "pre, code, style, mjx-container, .sig, .field-list p > strong:first-child";
    article.querySelectorAll(code).forEach(e => e.remove());
    return {
        prose: article.textContent,
        links: all("a[href]").map(a => a.href),
        images: all("img").filter(i => !i.naturalWidth).map(i => i.src),
        errors: all(".stderr, .traceback, .problematic, .system-message, [data-mjx-error]").length,
        outputs: all(".cell_output").map(e => e.textContent).join("\\n"),
        overflow: document.documentElement.scrollWidth - innerWidth,
    };
}"""


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    assert executable, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@cache
def list_anchors(path):
    return {"", *re.findall(r'\bid="([^"]+)"', path.read_text("utf-8"))}


def find_page_errors(browser, path):
    page, errors = browser.new_page(viewport=PHONE, offline=True), []
    page.on("requestfailed", lambda request: errors.append(f"failed: {request.url}"))
    page.goto(path.as_uri())
    content = page.evaluate(READ_PAGE_SCRIPT)
    page.close()
    for link in (urlsplit(url) for url in content["links"] if url.startswith("file:")):
        target, anchor = Path(unquote(link.path)), unquote(link.fragment)
        if not target.is_file() or (anchor and anchor not in list_anchors(target)):
            errors.append(f"broken link: {link.geturl()}")
    errors += [f"broken image: {url}" for url in content["images"]]
    for raw in re.finditer(MARKUP, content["prose"]):
        errors.append(f"raw markup: {content['prose'][max(0, raw.start() - 30) : raw.end() + 30]}")
    if content["errors"] or re.search(r"Warning:|Traceback|\bnan \[|\bnan%", content["outputs"]):
        errors.append("warning: in an output or a formula")
    return errors + ["overflow: wider than a phone"] * (content["overflow"] > 1)


def test_site_exists():
    assert SITE / "book/index.html" in PAGES, "run: make book"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_page_has_no_errors(browser, path):
    assert find_page_errors(browser, path) == []


def test_speed_baselines_agree_with_ours():
    newest = max(SITE.parent.glob("runs/speed/*/timings.parquet"), key=lambda p: p.stat().st_mtime)
    timings = pd.read_parquet(newest).query("path != 'Folders, bfloat16'")
    errors = timings[["score_error", "auroc_error", "gradient_error"]].max()
    assert (errors < 0.01).all(), errors


def test_every_error_type_is_detected(browser, tmp_path):
    (path := tmp_path / "page.html").write_text(
        '<article><a href="#gone">**bold**</a><img src="gone.png"><p style="width: 900px">.</p>'
        '<div class="cell_output"><pre>UserWarning: no</pre></div></article>'
    )
    kinds = {error.partition(":")[0] for error in find_page_errors(browser, path)}
    assert kinds == {"failed", "broken link", "broken image", "raw markup", "warning", "overflow"}

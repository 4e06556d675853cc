"""How soon the page follows a change, in a real browser, and its screenshot.

python -m benchmarks speed page
"""

import numpy as np
from playwright.sync_api import Page

from benchmarks.browser import launch_chromium, serve_page
from benchmarks.tables import DOCS, format_markdown_table, publish_block

# Types a number of covariates, and gives the milliseconds until each part shows that design.
CHANGE = """async ([p, parts]) => {
  const start = performance.now();
  const field = document.querySelector("[name=p]");
  field.value = p;
  field.dispatchEvent(new Event("input", { bubbles: true }));
  return Promise.all(parts.map((id) => new Promise((done) => {
    const part = document.getElementById(id);
    const watch = new MutationObserver(() => {
      if (part.ariaBusy === "false") { watch.disconnect(); done(performance.now() - start); }
    });
    watch.observe(part, { childList: true });
  })));
}"""
DESIGNS = {
    "the paper's": "n=10000&gamma=0.1",
    "`estimate`, correlated": "n=10000&gamma=1&like=estimate&correlation=0.6",
    "DoubleML, partially linear": "n=10000&gamma=1&like=doubleml&score=partially-linear&treated_share=0.3",
    "DoubleML, lassos": "n=500&gamma=1&like=doubleml&adjustment=lasso",
    "DoubleML, lassos, correlated": "n=500&gamma=1&like=doubleml&adjustment=lasso&correlation=0.5",
}
FIGURES = ("inflation", "coverage", "penalty", "power")


def main() -> None:
    """Rebuild the table and the screenshot."""
    with serve_page() as (address, _), launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 1240})
        page.goto(address)
        page.wait_for_function("!$('.part[aria-busy=true]:visible').length")
        page.screenshot(path=DOCS / "page.png")
        rows = [[name, *_measure_times(page, f"{address}?p=100&{query}")] for name, query in DESIGNS.items()]
    titles = ["design", "the answer", "while the rest is at work", "the table", "the advice", "a figure"]
    publish_block("page", format_markdown_table(titles, rows))


def _measure_times(page: Page, address: str) -> list[str]:
    counts = iter(np.random.default_rng(0).permutation(np.arange(150, 250)).tolist())
    page.goto(address)
    page.wait_for_selector("#answer[aria-busy=false]")
    at_rest = []
    for figure in FIGURES:
        page.get_by_role("tab", name=figure).click()
        at_rest.append(page.evaluate(CHANGE, [next(counts), ["answer", "schemes", "advice", figure]]))
        assert page.locator(f"#{figure} img").count()
    at_work = []
    for _ in range(9):
        at_work += page.evaluate(CHANGE, [next(counts), ["answer"]])
        page.wait_for_timeout(60)  # by when the slow parts have been asked for
    answer, *slow = np.median(at_rest, axis=0)
    return [f"{value:,.0f} ms" for value in (answer, np.median(at_work), *slow)]

"""The manual's examples and the notebooks run and print what they show, and the manual's links resolve."""

import doctest
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?")


def format_page_id(page):
    return page.relative_to(ROOT).as_posix()


def parse_numbers(text):
    return [float(number.replace(",", "")) for number in NUMBER.findall(text)]


def parse_examples(page):
    return re.findall(r"```(console|pycon)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def parse_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def collect_cell_outputs(notebook):
    """Return each cell's text, with whitespace normalised, and its figure count."""
    results = []
    for cell in notebook.cells:
        outputs = cell.get("outputs", [])
        text = "".join(output.get("text") or output.data.get("text/plain", "") for output in outputs)
        figure_count = sum("image/png" in output.get("data", {}) for output in outputs)
        results.append((" ".join(text.split()), figure_count))
    return results


@pytest.mark.parametrize("page", [page for page in PAGES if parse_examples(page)], ids=format_page_id)
def test_example_output_matches_page(page, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, text in parse_examples(page):
        if language == "console":
            command, _, expected = text.partition("\n")
            assert run(command.removeprefix("$ aipw-theory ")).stdout == expected
        else:
            test = doctest.DocTestParser().get_doctest(text, namespace, page.name, None, 0)
            assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
            namespace = test.globs


@pytest.mark.parametrize("page", PAGES, ids=format_page_id)
def test_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or anchor in parse_anchors(path)


def test_source_references_name_existing_pages_and_headings():
    references = {
        reference
        for path in ROOT.glob("aipw_theory/**/*.py")
        for reference in re.findall(r'(docs/[\w/-]+\.md)(?:, "([^"]+)")?', path.read_text("utf-8"))
    }
    assert references
    for page, heading in references:
        assert f"# {heading}" in (ROOT / page).read_text("utf-8")


def test_generated_blocks_are_unique_nonempty_and_in_evidence_pages():
    blocks = [
        (page, name, body)
        for page in PAGES
        for name, body in re.findall(
            r"<!-- ([\w-]+) -->(.*?)<!-- /\1 -->", page.read_text("utf-8"), re.DOTALL
        )
    ]
    assert {page.parent.name for page, _, _ in blocks} == {"evidence"}
    assert len({name for _, name, _ in blocks}) == len(blocks)
    assert [name for _, name, body in blocks if not body.strip()] == []


@pytest.mark.validation
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook_output_matches_stored_output(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    stored = collect_cell_outputs(notebook)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert any(text for text, _ in stored)
    for (expected, expected_figure_count), (actual, figure_count) in zip(
        stored, collect_cell_outputs(notebook), strict=True
    ):
        assert (NUMBER.sub("#", actual), figure_count) == (NUMBER.sub("#", expected), expected_figure_count)
        # Another BLAS may change the last digit.
        assert parse_numbers(actual) == pytest.approx(parse_numbers(expected), rel=2e-3, abs=1e-9)

import re
from pathlib import Path

import pytest

import prereg
from tests.support.docs_examples import DOCS, run_examples

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    ["tutorial", "formats", "gates", "plan", "python", "power", "recipes", "record", "tasks"],
)
def test_the_examples_run(page, tmp_path, tiny_model):
    run_examples(f"{page}.md", tmp_path, {"HuggingFaceTB/SmolLM2-135M-Instruct": tiny_model})


def test_the_readme_plan_runs_on_the_example_data(tmp_path):
    prereg.init(tmp_path / "study")
    run_examples("../README.md", tmp_path)
    assert [cell.test for cell in prereg.verdict(tmp_path / "study").cells] == ["gain"]


def test_the_paths_in_the_architecture_page_exist():
    text = (DOCS / "architecture.md").read_text("utf-8")
    paths = re.findall(r"`((?:prereg|harness|stats|ledgers|replay|tests|benchmarks)/\S*)`", text)
    assert paths
    assert [path for path in paths if not (DOCS.parent / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = Path(page.parent, name) if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]

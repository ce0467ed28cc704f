import csv
import re
import shutil
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

import prereg
from prereg.reports.formatting import escape_control_characters
from tests.support import studies
from tests.support.forgery import Forgery

MARKUP = r'=<img src=x onerror="alert(1)"> | \input{x} $5 & 10% *b* [l](u) _i_'


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Crossed pairs, doses and a label call for every kind of plot."""
    directory, random = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    contexts = [
        {"id": f"c{n}", "trained": n < 6, "band": MARKUP * (n > 4), "label": n % 2}
        for n in range(12)
    ]
    studies.write_lines(directory / "contexts.jsonl", contexts)
    run = {
        "task": "import",
        "items": {"path": "contexts.jsonl", "sources": "trained"},
        "factors": {"arm": [MARKUP, "plain"], "dose": [-1, 0, 1]},
        "measures": ["effect", "distance"],
    }
    pooled = {"measure": "effect", "average_over": ["arm", "dose"]}
    tests = [
        {"name": MARKUP, "measure": "effect", "for_each": ["arm", "dose"]},
        {"name": "rho", "statistic": "spearman", "against": "distance", **pooled},
        {"name": "auc", "statistic": "auc", "label": "label", **pooled},
    ]
    plan = {
        "prereg": 1,
        "title": MARKUP,
        "runs": {"pairs": run},
        "families": {"all": {"run": "pairs", "resamples": 500, "tests": tests}},
        "gates": {
            "works": {
                "families": "all",
                "tests": MARKUP,
                "for_each": "arm",
                "require": ["ci_low > 0"],
            }
        },
    }
    studies.write_plan(directory, plan)
    prereg.lock(directory)
    names = ["source", "bystander", "arm", "dose"]
    ids = [context["id"] for context in contexts]
    rows = pd.MultiIndex.from_product(
        [ids[:6], ids, [MARKUP, "plain"], [-1, 0, 1]], names=names
    ).to_frame(False)
    rows["distance"] = random.normal(size=len(rows))
    prereg.import_results(
        directory, rows.assign(effect=rows.distance + 3 * (rows.arm == "plain") + rows.dose)
    )
    plan["gates"]["works"]["require"] = ["estimate > -9"]
    studies.write_plan(directory, plan)
    prereg.amend(directory, reason=MARKUP)
    prereg.report(directory)
    return directory


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.mark.parametrize(("width", "media"), [(1200, "screen"), (360, "screen"), (700, "print")])
def test_the_page_in_a_browser(study, browser, width, media):
    page, events = browser.new_page(viewport={"width": width, "height": 800}), []
    for event in ("console", "pageerror", "dialog", "request"):
        page.on(event, lambda event: events.append(getattr(event, "url", event)))
    page.emulate_media(media=media)
    address = (study / "report/index.html").as_uri()
    page.goto(address)
    assert events == [address]
    assert page.inner_text("h1") == MARKUP
    assert page.locator("img, script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    sizes = "cells => cells.map(cell => parseFloat(getComputedStyle(cell).fontSize))"
    assert min(page.locator(".forest td, .stacked td").evaluate_all(sizes)) >= 10
    headings = page.locator("h2").all_inner_texts()
    assert headings[:6] == [
        "Gates",
        "Families",
        "Dose response",
        "ROC curves",
        "Predictors",
        "Leakage",
    ]
    assert page.locator(".forest circle").count() == len(prereg.verdict(study).cells)
    assert page.locator("#gates + table .badge").all_inner_texts() == [
        "fail",
        "pass",
        "pass",
        "pass",
    ]
    assert page.locator("#gates + table .exploratory").count() == 2
    conditions = [" ".join(text.split()) for text in page.locator(".conditions").all_inner_texts()]
    first_gate = prereg.verdict(study).gates[0]
    assert conditions[0] == f"✗ ci_low > 0 ({first_gate.cell.ci_low:.3g})"
    assert conditions[-1].startswith("✓ estimate > -9")
    assert f"intervals: {first_gate.cell.interval}" in page.inner_text("main")
    assert f"--expect {prereg.status(study).record}" in page.inner_text("pre")


def test_text_stays_text_in_every_table(study):
    with (study / "report/cells.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["test"] == "'" + MARKUP
    assert [float(row["estimate"]) for row in rows] == [
        c.estimate for c in prereg.verdict(study).cells
    ]
    for name in ("cells.md", "gates.md", "plan.md"):
        html = MarkdownIt().enable("table").render((study / "report" / name).read_text("utf-8"))
        assert set(re.findall(r"<(\w+)", html)) <= {
            "h1",
            "h2",
            "h3",
            "p",
            "table",
            "thead",
            "tbody",
            "tr",
            "th",
            "td",
        }
        assert "*b* [l](u) _i_" in html
    for line in (study / "report/cells.tex").read_text().splitlines()[6:-3]:
        assert len(re.findall(r"(?<!\\)&", line)) == 8
        assert not re.search(r"(?<!\\)[%$_]|\\input", line)


def test_the_page_of_a_forged_record_opens_with_a_warning(tmp_path, study):
    forged = shutil.copytree(study, tmp_path / "study")
    forgery = Forgery(forged).edit_tables("instances-*", lambda rows: rows.assign(dose=-rows.dose))
    report = prereg.report(forgery.write_record())
    assert report.audit.exit_status == 1
    page = Path(report.page).read_text("utf-8")
    assert page.index("This record fails") < page.index(">Gates<")


def test_numbers_tex_has_each_figure_under_an_inert_key(study):
    verdict, text = prereg.verdict(study), (study / "report/numbers.tex").read_text("utf-8")
    lines = text.splitlines()[5:]
    values = dict(
        re.fullmatch(r"\\preregdefine\{([\w./=+:-]+)\}\{(.*)\}", x).groups() for x in lines
    )
    assert len(values) == len(lines)
    assert values["record"] == verdict.record
    assert values["all/rho/estimate"] == rf"\ensuremath{{{verdict.cells[-2].estimate:.3g}}}"
    assert values["gate/works/arm=plain/verdict"] == "pass"
    assert values["gate/works/arm=plain:2/verdict"] == "pass (exploratory, descriptive)"
    assert "input" not in "".join(values.values())


def test_the_page_names_each_levels_model_and_quotes_its_responses(tmp_path, tiny_models):
    def keep_generated_run(plan):
        run = plan["runs"]["generated"] | {"chat": False, "max_tokens": 3}
        run["compare"]["small"] = {"system": MARKUP}
        plan |= {"runs": {"generated": run}, "gates": {}}
        plan["families"] = {
            "any": {
                "run": "generated",
                "tests": [{"name": "any", "measure": "correct", "for_each": ["model"]}],
            }
        }

    studies.write_template_study(tmp_path, "benchmark", tiny_models, 12, keep_generated_run)
    page = Path(prereg.report(studies.lock_and_run_study(tmp_path)).page).read_text("utf-8")
    assert f"<td>model=large<td>{tiny_models['360M'].name}<" in page
    assert "<img" not in page
    (tokens,) = tmp_path.glob("record/attempts/*/answers/tokens-*")
    texts = {escape_control_characters(t) for t in pd.read_parquet(tokens).text.dropna()}
    quoted = re.findall(r"<blockquote>(.*?)</blockquote>", page, re.DOTALL)
    assert len(quoted) == 3
    assert {unescape(text) for text in quoted} <= texts


def test_a_latex_key_never_names_another_level(tmp_path):
    plan, keys = studies.write_compare_study(tmp_path), {"<5": "(3c)5", ">5": "(3e)5", "-5": "-5"}
    items = [{"item": f"q{n}", "topic": n, "size": [*keys][n % 3]} for n in range(48)]
    studies.write_csv(tmp_path / "items.csv", items)
    plan["families"]["primary"]["tests"][0]["for_each"] = ["size"]
    studies.write_plan(tmp_path, plan)
    prereg.lock(tmp_path)
    results = studies.write_csv(tmp_path / "results.csv", studies.generate_compare_rows(1))
    prereg.import_results(tmp_path, results)
    macros = Path(prereg.report(tmp_path).page).with_name("numbers.tex").read_text()
    for cell in prereg.verdict(tmp_path).cells:
        key = f"primary/gain/size={keys[cell.at['size']]}/estimate"
        assert f"{{{key}}}{{\\ensuremath{{{cell.estimate:.3g}}}}}" in macros

"""The page in headless Chromium."""

import csv
import os
import re
import shlex
import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from markupsafe import escape
from playwright.sync_api import sync_playwright

from raybatch.report.checks import judge
from raybatch.report.render import charts
from raybatch.report.stats import metrics
from raybatch.scores import SCORES
from tests.jobs import scores
from tests.report import nights
from tests.report.nights import BAD_APP, BAD_SINCE
from tests.report.synthetic import Folder, Made

pytestmark = pytest.mark.slow

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
MARKUP = "</p><script>document.title='run'</script><img src=x onerror=alert(1)> \"a\" 'b' {{ 7*7 }}"
HOSTILE = {  # what a row holds, and what a reader should see
    MARKUP: MARKUP,
    "[bold red]x[/] \x1b[2J\x1b]0;title\x07\r": r"[bold red]x[/] \x1b[2J\x1b]0;title\x07",
    "שלום مرحبا \u202eexe.txt": r"שלום مرحبا \u202eexe.txt",
}
OVERFLOW = "document.documentElement.scrollWidth - innerWidth"
IN_BAD_APP = f"app = {BAD_APP}"


@pytest.fixture(scope="module")
def visit():
    """Opens a page or a folder's, and afterwards checks that it logged and asked for nothing."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no `chromium` is on PATH")

    @cache  # a new one costs more than most of these tests
    def tab(has_script):
        permissions = ["clipboard-read", "clipboard-write"]
        page = browser.new_page(java_script_enabled=has_script, permissions=permissions)
        page.on("request", lambda request: events.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: events.append(what))
        return page

    @contextmanager
    def visit(file, width=1100, has_script=True, color_scheme="light", forced_colors="none"):
        page = tab(has_script)
        url = Path(file.output.path("report.html") if isinstance(file, Folder) else file).as_uri()
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media="screen", color_scheme=color_scheme, forced_colors=forced_colors)
        page.goto("about:blank")  # or a second visit would keep the scroll position
        events.clear()
        page.goto(url)
        yield page
        assert set(events) == {url}

    events = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield visit
        browser.close()


def cells(table):
    return table.evaluate("t => [...t.rows].map(r => [...r.cells].map(c => c.textContent.trim()))")


def tiles(page):
    """The verdict's figures, by their titles."""
    titles, figures = (
        page.locator(f"#figures {part}").all_inner_texts() for part in ("dt", ".figure")
    )
    return dict(zip(titles, figures, strict=True))


def listed_ids(page):
    return set(map(int, page.locator(".listing li:not([hidden]) .id").all_text_contents()))


@pytest.fixture(scope="module")
def pages(tmp_path_factory, tiny_members):
    return nights.run_nights(tmp_path_factory.mktemp("nights"), tiny_members[0])


@pytest.fixture(scope="module")
def tonight(pages):
    return pages[nights.TONIGHT]


@pytest.fixture(scope="module")
def flagged_ids(tonight):
    """Gives those of tonight's flagged rows whose lines in the log have the given values."""
    table = scores(tonight.parents[2] / "out", "traffic")
    flagged = set(table["id"].filter(table["flagged"]).to_pylist())
    rows = [row for day in nights.LOG.values() for row in day if row["id"] in flagged]
    return lambda days=nights.LOG, app=None: {
        row["id"] for row in rows if row["id"] // 1000 in days and app in (None, row["app"])
    }


@pytest.fixture
def export(cli, monkeypatch, tmp_path):
    """Runs a command of the page, and gives the ids in the file that it writes."""
    monkeypatch.chdir(tmp_path)

    def export(command):
        program, *arguments = shlex.split(command)
        assert (program, cli(*arguments).exit_code) == ("raybatch", 0)
        with Path(arguments[-1]).open(encoding="utf-8-sig", newline="") as file:
            return {int(row["id"]) for row in csv.DictReader(file)}

    return export


@pytest.mark.parametrize("width", [1100, 360])
def test_the_first_screen_says_where_and_since_when_and_copies_the_command_for_those_rows(
    visit, tonight, flagged_ids, export, width
):
    with visit(tonight, width) as page:
        assert page.inner_text(".level").endswith("Alert")
        assert (tiles(page)["Where"], tiles(page)["Since"]) == (IN_BAD_APP, BAD_SINCE)
        assert page.locator("#verdict button").bounding_box()["y"] < 700
        assert page.evaluate(OVERFLOW) == 0
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        page.wait_for_selector("#verdict button:text('Copied')")
        ids = export(page.evaluate("navigator.clipboard.readText()"))
        assert ids == flagged_ids((7, 8, 9), BAD_APP)
        title = page.inner_text("#verdict .title")
        assert title == f"Export the slice’s {len(ids)} new flagged rows"


def test_without_a_script_all_is_readable_and_each_command_gives_the_rows_that_it_counts(
    visit, tonight, flagged_ids, export
):
    with visit(tonight, has_script=False) as page:
        sections = [section.get_attribute("id") for section in page.locator("section").all()]
        assert sections == ["verdict", "findings", "groups", "slices", "rows", "datasets", "run"]
        assert page.locator("button:visible, select:visible, input:visible").count() == 0
        for box in page.locator(".finding .command").all():
            ids = export(box.locator("code").inner_text())
            assert str(len(ids)) in box.locator(".title").inner_text().split()
        for card in page.locator(".groups > li").all():
            ids = export(card.locator("code").inner_text())
            assert card.locator(".standing").inner_text().split() == [str(len(ids)), "new", "rows"]
        assert export(page.inner_text("#rows code")) == flagged_ids()
        assert len(listed_ids(page)) == 200 < len(flagged_ids())
        assert page.inner_text("#rows .status").startswith(f"{len(flagged_ids())} flagged rows, ")
        assert "This page lists 200" in page.inner_text("#rows .status")

        _, worst, *others = cells(page.locator("#slices table").first)
        assert worst[:3] == [IN_BAD_APP, "285", str(len(flagged_ids((7, 8, 9), BAD_APP)))]
        assert re.fullmatch(rf"\d\d times the rate since {BAD_SINCE} stands out", worst[-1])
        assert {row[-1] for row in others} <= {"within it", "not clearly above it"}


def test_filters_count_the_rows_that_are_not_listed_also_on_paper(
    visit, tonight, flagged_ids, export
):
    whole = len(flagged_ids())
    with visit(tonight) as page:
        page.emulate_media(media="print")
        assert page.locator(".listing li:visible").count() == 20
        page.emulate_media(media="screen")
        page.select_option("[name=day]", BAD_SINCE)
        of_day, listed = flagged_ids([8]), listed_ids(page)
        assert listed < of_day == export(page.inner_text("#rows code"))
        [card] = page.locator(".groups > li:visible").all()
        assert "zebra" not in card.inner_text()
        in_group = export(card.locator("code").inner_text())
        remark = card.locator(".matching").inner_text()
        assert remark == f"{BAD_SINCE}: {len(in_group)} of its rows."

        page.emulate_media(media="print")
        assert page.inner_text("#rows .status") == (
            f"Filtered by {BAD_SINCE}: {len(of_day)} of {whole} flagged rows. "
            f"This page lists {len(listed)} of them, and the command exports them all."
        )
        assert page.locator(".listing li:visible").count() == len(listed) > 20
        assert page.locator(".filtered-by").is_visible()
        page.emulate_media(media="screen")

        page.select_option("[name=slice]", label=IN_BAD_APP)
        of_both = flagged_ids([8], BAD_APP)
        assert export(page.inner_text("#rows code")) == of_both
        assert f": {len(of_both)} of {whole} flagged rows." in page.inner_text("#rows .status")
        page.select_option("[name=day]", nights.TONIGHT)
        page.fill("[name=search]", "1")
        assert f"Another {whole - 200} are not listed" in page.inner_text("#rows .status")


def test_back_forward_and_reloading_keep_the_filters_and_the_rows_in_step(visit, tonight):
    def state():
        values = [page.input_value(f"[name={name}]") for name in ("slice", "day", "search")]
        return (
            values,
            page.is_checked("[name=new]"),
            listed_ids(page),
            page.inner_text("#rows code"),
        )

    with visit(tonight) as page:
        states = [state()]
        for step in (
            lambda: page.locator("#slices a").first.click(),
            lambda: page.select_option("[name=day]", nights.TONIGHT),
            lambda: page.locator("[name=search]").press_sequentially("ZEBRA 90"),
        ):
            step()
            states.append(state())
        assert states[3][:2] == ([f"app={BAD_APP}", nights.TONIGHT, "ZEBRA 90"], True)
        assert states[0][2] >= states[1][2] > states[2][2] > states[3][2] > set()
        assert page.locator(".not-exported").is_visible()
        page.reload()
        assert state() == states[3]
        for move, place in ((page.go_back, 2), (page.go_back, 1), (page.go_forward, 2)):
            move()
            assert state() == states[place]
        page.click("nav a[href='#groups']")
        assert state() == states[2]
        page.click(".clear")
        assert state() == states[0]
        page.goto(f"{tonight.as_uri()}#rows&slice=app%3Dof+another+night")
        assert state() == states[0]


def test_filters_and_links_work_in_a_notebooks_frame(visit, tonight, tmp_path):
    frame = f'<iframe sandbox="allow-scripts" srcdoc="{escape(tonight.read_text())}"></iframe>'
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{frame}')
    with visit(tmp_path / "notebook.html") as page:
        page.frames[1].locator("#slices a").first.dispatch_event("click")
        assert page.frames[1].inner_text("#rows .status").startswith(f"Filtered by {IN_BAD_APP}")


def test_a_clear_night_offers_no_finding_and_no_command(visit, pages):
    with visit(pages[nights.CLEAR]) as page:
        assert page.inner_text(".level").endswith("All clear")
        assert (tiles(page)["New rows"], tiles(page)["Where"]) == ("225", "No slice")
        assert page.locator("#findings, #verdict .command, .bad").count() == 0


def test_an_outage_says_when_the_last_rows_came_and_shows_no_share(visit, pages):
    with visit(pages[nights.OUTAGE]) as page:
        assert page.inner_text(".level").endswith("Alert")
        assert tiles(page) == {"New rows": "0", "Last rows arrived": nights.TONIGHT}
        assert page.locator(".finding .chart .value").first.text_content() == "0"


def test_rows_that_came_late_are_dated_and_a_remark_on_the_fit_is_no_news(visit, tmp_path):
    folder = Folder(tmp_path, {"logs": Made(strange=30)}, report={"examples": 0})
    report, remark = folder.report(), f"{folder.context.scores[0]}: It has few rows."
    late = {"rows": 30, "first_day": "2026-01-02", "last_day": "2026-01-04"}
    report["drift"]["logs"]["late"], report["notes"] = late, [remark, "A file was passed over."]
    folder.publish(**report | judge(report))
    with visit(folder) as page:
        assert "Came late\n30 rows\ndated 2026-01-02 to 2026-01-04" in page.inner_text("#figures")
        assert page.locator("#notes li").all_inner_texts() == ["A file was passed over."]
        assert remark in page.inner_text("#run")


def test_a_changed_model_is_told_beside_the_verdict(visit, pages):
    with visit(pages[nights.CHANGED]) as page:
        assert f"The model changed on {nights.CHANGED} (prompt)" in page.inner_text("#verdict")


def test_a_backfill_gives_the_clocks_time_once_and_no_later_runs(visit, pages):
    with visit(pages[nights.BACKFILL]) as page:
        assert page.inner_text("h1") == f"raybatch backfill for {nights.BACKFILL}"
        assert "computed on" in page.inner_text("header")
        assert not re.search(r"\d\d:\d\d", page.text_content("main"))
        runs = [row[0] for row in cells(page.locator("#datasets .runs table"))[1:]]
        assert runs == [f"the run for {date}" for date in (nights.BACKFILL, "2026-03-03")]
        assert "model changed" not in page.inner_text("#verdict")


def test_answers_come_whole_before_the_flagged_rows_with_what_speaks_against_them(visit, tmp_path):
    folder = Folder(tmp_path, {"rag": Made(strange=3)}, report={"examples": 2})
    report, claim = folder.report(), "It ships from the Moon."
    answer = "The lid comes in blue and in green. " * 30 + claim
    span = {"start": len(answer) - len(claim), "end": len(answer), "score": 0.97, "text": claim}
    row = report["examples"]["rag"][0] | {"output": answer, "samples": ["It ships from Oslo."]}
    row |= {"unsupported": [span | {"evidence": "We are in Oslo."}]}
    row["scores"] = row["scores"] | {"ungrounded": 3.5}
    sure, unsure = (row | {"nearest": "My lid."} for row in report["flagged_rows"]["rag"][:2])
    flagged = [sure | {"reason": "SQL"}, unsure | {"reason": ""}]
    lists = {"review": {"rag": [row]}, "flagged_rows": {"rag": flagged}}
    folder.publish(scores=[*report["scores"], "ungrounded"], **lists)
    with visit(folder, 360) as page:
        assert page.locator("#answers + #rows").count() == 1
        shown = page.locator("#answers .answer p")
        assert shown.all_inner_texts() == [answer, "It ships from Oslo."]
        assert shown.first.evaluate("p => p.scrollHeight <= p.clientHeight")
        assert shown.locator("mark.unsupported").inner_text() == claim
        assert "We are in Oslo." in page.inner_text("#answers .claim")
        why = [text.strip() for text in page.locator(".listing .why").all_inner_texts()]
        assert why == ["SQL", "Nearest familiar row: My lid."]
        page.select_option("[name=reason]", "SQL")
        assert listed_ids(page) == {sure["id"]}
        assert page.evaluate(OVERFLOW) == 0


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """Every score, and 20 datasets."""
    datasets = {"news": Made(40, "in", references=True), "empty": Made(0, "out")}
    datasets |= {f"a_rather_long_name_{n}": Made(40, "out", shift=n) for n in range(7)}
    datasets |= {f"night {n}": Made(60, strange=n, failed=n) for n in range(11)}
    folder = Folder(tmp_path_factory.mktemp("full"), datasets, len(SCORES), report={"examples": 1})
    passes = {"encoder": {"seconds_a_row": 0.004, "scores": ["md_enc"]}}
    passes["decoder"] = {"seconds_a_row": None, "scores": ["msp"]}
    with patch.object(metrics, "RESAMPLES", 5):  # else most of this file's time
        return folder, folder.publish(passes=passes)


def test_the_tables_hold_the_figures_of_the_json(visit, full):
    folder, report = full
    with visit(folder) as page:
        assert page.inner_text(".sentence") == report["verdict"]["sentence"]
        shown = {}
        for table in page.locator(".aurocs").all():
            header, *rows = cells(table)
            for row in rows:
                pairs = zip(header[2:], row[2:], strict=True)
                shown |= {(row[0].split()[0], out): figure for out, figure in pairs}
        measured = [row for row in report["detection"] if row["out"] != "empty"]
        assert shown == {
            (row["score"], row["out"]): (
                f"{row['auroc']:.3f} ± {row['auroc_std']:.3f} {row['tpr1']:.0%} caught"
            )
            for row in measured
        }
        first = [row["auroc"] for row in measured if row["out"].endswith("_0")]
        best = page.locator(".aurocs").first.locator("td.best:nth-child(3)").all_inner_texts()
        assert {text.split()[0] for text in best} == {f"{max(first):.3f}"}
        assert "No figures for news against empty" in page.inner_text("#detection")

        keys = "rows", "failed", "truncated", "flagged"
        assert {
            row[0].removesuffix(" !"): row[2:6] for row in cells(page.locator("#dataset-table"))[1:]
        } == {
            name: [str(figures[key]) for key in keys]
            for name, figures in report["datasets"].items()
        }
        quality = cells(page.locator("#quality table").first)[1]
        assert quality[:4] == ["news", "40", "0", f"{report['quality']['news']['value']:.1f}"]
        assert [row[:2] for row in cells(page.locator("#costs"))[1:]] == [
            ["encoder", "4 ms"],
            ["decoder", "not timed"],
        ]


def test_of_several_datasets_the_troubled_lead_and_one_can_be_chosen(visit, full):
    folder, report = full
    with visit(folder) as page:
        first = report["findings"][0]["dataset"]
        assert page.locator(".chips a").first.inner_text() == first
        assert page.locator(".chips li").last.inner_text() == "night 0 no finding"
        assert not re.search(r"\b(PRR|ECE|FPR95)\b|(?<!\()TPR1", page.text_content("main"))
        page.select_option("[name=dataset]", "night 10")
        assert listed_ids(page) and page.locator(".listing:visible").count() == 1
        assert "--dataset 'night 10'" in page.inner_text("#rows code:visible")
        page.locator(".chips a").last.click()
        assert page.locator(".dataset .lead:visible").inner_text().startswith("60 rows: 0 failed")


def test_the_fullest_page_fits_a_phone_and_paper(visit, full):
    with visit(full[0], width=360) as page:
        assert page.evaluate(OVERFLOW) == 0
        assert page.locator("#figures").bounding_box()["y"] < 600
        for figure in ("#dataset-table td:nth-child(7)", ".aurocs td", "#quality td:nth-child(7)"):
            box = page.locator(figure).first.bounding_box()
            assert box["x"] + box["width"] < 360
        folded = page.locator("details .finding").first
        assert not folded.is_visible()
        page.set_viewport_size({"width": 688, "height": 1000})  # A4, less its margins
        page.emulate_media(media="print")
        assert page.evaluate(OVERFLOW) == 0
        assert folded.evaluate("finding => finding.checkVisibility()")


@pytest.mark.parametrize("forced", ["none", "active"])
def test_lines_and_text_are_light_on_a_dark_page(visit, tonight, forced):
    with visit(tonight, color_scheme="dark", forced_colors=forced) as page:

        def brightness(selector, name):
            colour = page.locator(selector).last.evaluate(f"e => getComputedStyle(e).{name}")
            return np.mean([int(channel) for channel in re.findall(r"\d+", colour)[:3]])

        assert brightness("section", "backgroundColor") < 40
        assert brightness(".runs polyline", "stroke") > 120 < brightness(".chart text", "fill")


def test_a_score_keeps_its_line_style_and_the_two_best_scores_are_linked(visit, tmp_path):
    datasets = {"in": Made(40, "in", references=True), "out": Made(40, "out", shift=3)}
    folder = Folder(tmp_path, datasets, 6, report={"examples": 0})
    quality = folder.findings()["quality"]
    quality["in"]["value"], last = 50, folder.context.scores[-1]
    quality["in"]["curves"][last] = [99] * len(quality["in"]["set_aside"])
    folder.publish(quality=quality)
    with visit(folder) as page:
        keys = page.locator(".legend span").evaluate_all(
            "all => all.map(key => [key.textContent, key.querySelector('path').outerHTML])"
        )
        scores, styles = map(set, zip(*keys, strict=True))
        assert len(scores) == len(styles) == len(set(map(tuple, keys))) < len(keys)
        gain = page.inner_text(".gain")
        assert f"that {last} ranks highest takes BLEU from 50.0 to 99.0 (+49.0)" in gain
        assert "best at detecting" in gain


def test_sections_with_nothing_to_say_are_left_out_until_they_have(tmp_path):
    folder = Folder(tmp_path, {"tonight": Made()}, report={"examples": 0})
    folder.publish()
    page = (tmp_path / "report.html").read_text()
    assert re.findall("<h[23]>(?:<bdi>)?([^<]*)", page) == [
        "The dataset",
        "tonight",
        "What was run",
    ]
    assert page.count('class="chart"') == 1
    folder.publish(day=2)
    assert "The flagged share in the last 2 runs" in (tmp_path / "report.html").read_text()


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    names = ["<i onclick=x>\"'", "[red]\x1b[2J", "\u202eabc"]
    datasets = {name: Made(1, strange=1, text=t) for name, t in zip(names, HOSTILE, strict=True)}
    datasets |= {"<b>in": Made(5, "in"), "[blink]\x07": Made(5, "out")}
    folder = Folder(tmp_path_factory.mktemp("hostile"), datasets)
    folder.publish()
    return folder


def test_hostile_rows_and_names_are_text_in_the_page(visit, hostile):
    with visit(hostile) as page:
        for kind in (".row", ".said", ".answer p"):
            seen = page.locator(kind).all_text_contents()[:3]
            assert [text.removesuffix(r"\r") for text in seen] == list(HOSTILE.values())
        names = ["<i onclick=x>\"'", r"[red]\x1b[2J", r"\u202eabc"]
        assert page.locator(".dataset > summary").all_inner_texts()[:3] == names
        assert page.locator("[onerror], [onclick]").count() == 0
        source = Path(charts.__file__).with_name("templates") / "page.js"
        assert page.locator("script").all_text_contents() == [source.read_text()]
        assert not re.search("[\x07\x1b\u202e]", page.content())


def test_no_credential_of_a_uri_reaches_the_page(tmp_path):
    settings = {"model": "s3://me:SECRET@bucket/model", "fit": "s3://bucket/fit?token=SECRET"}
    Folder(tmp_path, {}, **settings).publish()
    page = (tmp_path / "report.html").read_text()
    assert "SECRET" not in page
    assert "s3://bucket/fit" in page

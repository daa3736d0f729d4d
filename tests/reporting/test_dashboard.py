"""The dashboard in Chromium and Firefox, at the widths of a laptop and a phone."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from rnnlab.reporting.curves import PALETTE
from tests.reporting.test_report import HTML_INJECTION, write_fake_run, write_mixed_runs
from tests.support import Workspace, read_results, run_cli

pytestmark = pytest.mark.slow

LAPTOP, PHONE = 1280, 390
DEFAULT_NAME = "2027-01-05_10-{:02}-{:02}_lstm"
# Playwright's own Firefox is a download, so this drives the system's by WebDriver BiDi.
LAUNCH_OPTIONS = {
    "chromium": {"executable_path": shutil.which("chromium")},
    "firefox": {
        "executable_path": shutil.which("firefox-esr"),
        "channel": "moz-firefox",
        "firefox_user_prefs": {"browser.sessionhistory.max_total_viewers": 0},  # so Back reloads
    },
}
# Resolves with the text of the next file that the page offers for download.
CAPTURE_DOWNLOAD = """() => {
  const create = URL.createObjectURL;
  window.download = new Promise((resolve) => {
    URL.createObjectURL = (blob) => (resolve(blob.text()), create(blob));
  });
}"""


def build_page(runs, *flags):
    path = runs.parent / f"{runs.name}{len(flags)}.html"
    assert (result := run_cli("report", runs, "--html", path, *flags)).code == 0, result.err
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory, toy_corpus, translator):
    """Two grids with equal names, a rerun, a capped stage, two failures and a translator."""
    workspace = Workspace(tmp_path_factory.mktemp("trained") / "runs", toy_corpus)
    common = ["adapt=dynamic", "adapt.lr=0.001", "trainer.log_every_n_steps=10"]
    grids = {
        "a/grid": ["model.mlp_size=null,4,16", "seed=0,1"],
        "b/grid": ["adapt.max_tokens=40", "optimizer.lr=0.0001,1e38", "data.batch_size=6,99999"],
    }
    for name, overrides in grids.items():
        assert run_cli(*workspace.build_arguments(name, *common, *overrides), "-m").code == 0
    workspace.train("rerun", *common)
    shutil.copytree(translator, workspace.directory / "translator")
    return workspace.directory


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write_mixed_runs(tmp_path_factory.mktemp("mixed") / "runs")


@pytest.fixture(scope="module")
def page_of_200(tmp_path_factory):
    runs = tmp_path_factory.mktemp("many") / "runs"
    for index in range(200):
        noise = {f"noise{n}": index * (7 + 2 * n) % 3 + index // 199 for n in range(13)}
        name = DEFAULT_NAME.format(*divmod(index, 60))
        run = write_fake_run(runs / name, 100 + index, **noise, size=index)
    run.update_results(status="pruned", valid=None, test=None)
    return build_page(runs)


@pytest.fixture(scope="module")
def playwright():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as instance:
        yield instance


@pytest.fixture(scope="module", params=LAUNCH_OPTIONS)
def browser(playwright, request):
    instance = getattr(playwright, request.param).launch(**LAUNCH_OPTIONS[request.param])
    yield instance
    instance.close()


@pytest.fixture
def open_page(browser):
    """Yield a function that opens a report, then assert no page error or network request."""
    errors, pages = [], []

    def record_request(request):
        if not request.url.startswith(("file:", "blob:", "data:", "about:")):
            errors.append(request.url)

    def open_file(path, width=LAPTOP, **device):
        viewport = {"width": width, "height": 700}
        pages.append(page := browser.new_page(viewport=viewport, **device))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", record_request)
        page.goto(path.as_uri())
        page.wait_for_selector(".curves svg.main-svg")
        return page

    yield open_file
    assert (errors, {page.title() for page in pages}) == ([], {"rnnlab report"})
    for page in pages:
        page.close()


only_chromium = pytest.mark.parametrize("browser", ["chromium"], indirect=True)
both_widths = pytest.mark.parametrize("width", [LAPTOP, PHONE])


def get_texts(scope, selector):
    return scope.locator(selector).all_text_contents()


def get_labels(scope):
    return get_texts(scope, "tbody tr:not([hidden]) .label")


def find_row(scope, text):
    return scope.locator("tbody tr", has_text=text)


def get_cell_text(section, name, column):
    return get_texts(find_row(section, name), "td")[get_texts(section, "th").index(column)]


def find_chart(scope, title):
    return scope.locator(f"figure:has(h3:text-is('{title}'))")


def read_chart(figure, expression):
    return figure.locator(".chart").evaluate(f"chart => {expression}")


def get_curve_colors(page):
    traces = "chart.data.filter(t => t.legendgroup).map(t => [t.legendgroup, t.line.color])"
    return dict(read_chart(page.locator(".curves"), traces))


def download_text(page, button):
    page.evaluate(CAPTURE_DOWNLOAD)
    button.click()
    return page.evaluate("window.download")


def test_table_and_bars_match_trained_runs(open_page, trained):
    page = open_page(build_page(trained))
    section, translation = (page.locator("section", has_text=t) for t in ("toy.txt", "en to es"))
    assert (page.locator("section").count(), len(get_labels(section))) == (2, 7)
    assert {get_cell_text(section, f"mlp_size={size}", "seeds") for size in (4, 16)} == {"2"}
    capped = read_results(trained / "b/grid/0")["test"]
    static = f"{capped['comparable_perplexity']:.2f}"
    assert get_cell_text(section, "b/grid/0", "static baseline") == static
    assert get_cell_text(section, "b/grid/1", "status") == "diverged"
    assert "b/grid/1 diverged" in page.locator(".problems").inner_text()
    # This trial failed before its first step.
    assert get_cell_text(section, "b/grid/2", "data.batch_size") == "99999"
    assert (
        read_chart(find_chart(section, "optimizer.lr"), "chart.data.flatMap(t => t.y)").count(
            "no value"
        )
        == 3
    )

    whole = find_chart(section, "Static against dynamic: test perplexity")
    assert len({bar.bounding_box()["y"] for bar in whole.locator(".point path").all()}) == 6
    prefix = find_chart(section, "Static against dynamic: test perplexity, first 40 tokens")
    assert get_texts(prefix, ".bartext") == [static, f"{capped['dynamic_perplexity']:.2f}"]
    assert get_texts(translation, "th")[3:5] == ["valid BLEU", "test BLEU"]
    assert get_cell_text(translation, "translator", "test BLEU") == "100.00"
    bleu = find_chart(translation, "Static against dynamic: test BLEU")
    dynamic_bleu = read_results(trained / "translator")["test"]["dynamic_bleu"]
    assert get_texts(bleu, ".bartext") == ["100.00", f"{dynamic_bleu:.2f}"]

    sizes = find_chart(section, "model.mlp_size")
    assert read_chart(sizes, "chart.layout.xaxis.type") == "linear"
    assert get_texts(sizes, ".x2tick") == ["null"]
    for _ in range(2):  # in either direction, a metric of fewer tokens is not ranked among the rest
        section.locator("th").nth(get_texts(section, "th").index("test dynamic")).dispatch_event(
            "click"
        )
        assert get_texts(section, "tbody .name").index("b/grid/0") == 3


def test_dynamic_ranking_holds_one_kind_of_metric(open_page, mixed):
    page = open_page(build_page(mixed, "--by", "dynamic"))
    whole, capped = page.locator("section").all()
    assert "first 100 validation tokens" in get_texts(capped, "h2")[0]
    assert len(get_labels(capped)) == 1
    assert get_texts(whole, "th")[1] == "valid dynamic"
    values = read_chart(find_chart(whole, "model.dropout"), "chart.data.flatMap(t => t.y)")
    assert sorted(filter(None, values), key=str) == [80, 85, 90, "no value", "no value"]
    for split, expected in (("validation", ["100.00", "80.00"]), ("test", ["95.00", "75.00"])):
        bars = get_texts(
            find_chart(whole, f"Static against dynamic: {split} perplexity"), ".bartext"
        )
        assert [bars[0], bars[len(bars) // 2]] == expected
    assert "bits per character" not in whole.inner_text()


@both_widths
def test_curves_have_labels_keys_and_stable_colors(open_page, mixed, width):
    page = open_page(build_page(mixed), width)
    curves = page.locator(".curves")
    labels = get_labels(page)
    assert labels[:2] == ["lstm, dropout=0.1", "lstm, dropout=0.2"]
    assert {"ngram, order=3", "ngram, order=5"} < set(labels)
    assert get_texts(page, ".settings h3")[0] == "model.dropout"
    assert "trainer.max_epochs" not in get_texts(page, "th")
    assert 10 ** read_chart(curves, "chart.layout.yaxis.range[1]") < 2500
    assert read_chart(curves, "chart.data.find(t => t.name == 'ngram, order=5').y") == [140, 140]

    svg = ElementTree.fromstring(download_text(page, curves.get_by_role("button", name="SVG")))
    text = " ".join(svg.itertext())
    keys = "training", "s.d. over seeds", "without training steps", "diverged, off"
    assert [expected for expected in (*labels, *keys) if expected not in text] == []
    setting = find_chart(page, "model.dropout")
    svg = download_text(page, setting.get_by_role("button", name="SVG"))
    keys = "finished", "diverged", "pruned, at its best point so far", labels[0]
    assert [expected for expected in keys if expected not in svg] == []
    for chart in (curves.locator(".chart"), setting.locator(".chart")):
        outer, legend = chart.bounding_box(), chart.locator(".legend .scrollbox").bounding_box()
        for start, size in (("x", "width"), ("y", "height")):
            assert (
                outer[start]
                <= legend[start]
                < legend[start] + legend[size]
                <= outer[start] + outer[size]
            )

    colors = get_curve_colors(page)
    find_row(page, "order=3").get_by_role("checkbox").check()
    assert get_curve_colors(page) == {"ngram, order=3": colors["ngram, order=3"]}
    page.get_by_role("button", name="Clear selection").click()
    assert get_curve_colors(page) == colors


def test_filter_agrees_with_where(open_page, mixed):
    page = open_page(build_page(mixed))
    queries = ["status=pruned", "model=lstm", "dropout=0.1,4e-1", "dropout!=0.1", "MODEL=x"]
    queries += [
        "model=ngram order!=3",
        "trainer.max_epochs=8",
        "prune=null",
        "order=4",
        "lstm",
        "name=muon",
    ]
    for query in queries:
        page.get_by_label("Filter").fill(query)
        flags = [flag for condition in query.split() for flag in ("--where", condition)]
        result, message = run_cli("report", mixed, *flags, "--json"), get_texts(page, ".message")[0]
        assert bool(message) == bool(result.code), query
        if not result.code:
            names = get_texts(page, "tbody tr:not([hidden]) .name")
            assert [str(mixed / name) for name in names] == [row["run"] for row in result.json_rows]
    page.get_by_label("Filter").fill("seed=1")
    assert "keeps all of its seeds" in get_texts(page, ".message")[0]


def test_back_restores_controls_and_chart(open_page, mixed, tmp_path):
    page = open_page(build_page(mixed))
    find_row(page, "dropout=0.2").get_by_role("checkbox").check()
    page.get_by_label("Horizontal axis").select_option("seconds")
    (tmp_path / "other.html").write_text("<title>other</title><button>stay</button>")
    page.goto((tmp_path / "other.html").as_uri())
    page.evaluate("history.back()")
    page.wait_for_selector(".curves svg.main-svg")
    assert page.get_by_label("Horizontal axis").input_value() == "seconds"
    assert find_row(page, "dropout=0.2").get_by_role("checkbox").is_checked()
    assert get_texts(page, ".curves .xtitle") == ["seconds of training"]
    assert list(get_curve_colors(page)) == ["lstm, dropout=0.2"]


def test_table_sorts_and_exports_its_columns(open_page, mixed):
    flags = "--columns", "model.dropout,test"
    page = open_page(build_page(mixed, *flags))
    assert get_texts(page, "th") == ["run", "model.dropout", "test"]
    for name, flag in (("CSV", "--csv"), ("LaTeX", "--latex")):
        expected = run_cli("report", mixed, *flags, flag).out
        assert download_text(page, page.get_by_role("button", name=name)) == expected
    page.get_by_label("Filter").fill("dropout=0.2,0.4")
    assert download_text(page, page.get_by_role("button", name="CSV")).count("\n") == 3
    for expected in (["0.2", "0.4"], ["0.4", "0.2"]):
        page.get_by_role("button", name="model.dropout").click()
        assert get_texts(page, "tbody tr:not([hidden]) td.setting") == expected


@both_widths
def test_200_default_names_stay_readable(open_page, page_of_200, width):
    page = open_page(page_of_200, width)
    assert get_labels(page) == [f"size={index}" for index in range(200)]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    if width == LAPTOP:
        box = page.locator("th", has_text="model.size").bounding_box()
        assert box["x"] + box["width"] < width
    titles = get_texts(page, ".settings h3")
    assert (titles[0], len(titles)) == ("model.size", 14)
    assert find_chart(page, "model.size").locator(".scatterlayer .point").count() == 200

    scroll = "box => { box.scrollTo(9999, 5000); return box.scrollLeft; }"
    assert page.locator(".scroll").evaluate(scroll) > 100
    boxes = [cell.bounding_box() for cell in page.locator("th").all()[:2]]
    x_bounds = [x for box in boxes for x in (round(box["x"]), round(box["x"] + box["width"]))]
    assert x_bounds == sorted(x_bounds)
    assert 0 <= x_bounds[0] < x_bounds[-1] < 0.75 * width
    assert 0 < boxes[0]["y"] < 350
    for size in (8, 150):
        find_row(page, re.compile(rf"size={size}2027")).get_by_role("button").click()
    assert abs(page.locator(".curves").bounding_box()["y"]) < 5
    colors = get_curve_colors(page)
    assert list(colors) == ["size=8", "size=150"]
    assert len({*colors.values(), *PALETTE}) == 2 + len(PALETTE)


@only_chromium
def test_touch_swipe_on_chart_scrolls_page(open_page, mixed):
    page = open_page(build_page(mixed), PHONE, has_touch=True, is_mobile=True)
    page.locator(".curves .chart").first.evaluate("chart => chart.scrollIntoView()")
    before, session = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for event_type, y in [("touchStart", 260), *(("touchMove", y) for y in range(240, 40, -20))]:
        points = [{"x": 200, "y": y}]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {before} + 100")


@only_chromium
def test_print_has_every_row_and_whole_numbers(open_page, page_of_200, tmp_path):
    open_page(page_of_200).pdf(path=tmp_path / "page.pdf", prefer_css_page_size=True)
    command = ["pdftotext", "-raw", tmp_path / "page.pdf", "-"]
    words = set(subprocess.check_output(command, text=True).split())
    assert [n for n in range(199) if not {f"size={n}", f"{100 + n}.00"} <= words] == []
    assert "started" in words  # the last column


def test_user_text_is_html_escaped(open_page, tmp_path):
    run = write_fake_run(tmp_path / "runs/a", 100, note=HTML_INJECTION)
    run.update_results(error=HTML_INJECTION)
    write_fake_run(tmp_path / "runs/<b>b", 99, note="<a href=x>y</a>")
    page = open_page(build_page(tmp_path / "runs"))
    assert HTML_INJECTION in get_texts(page, "td")
    assert "<b>b" in get_texts(page, ".name")
    assert "note=<a href=x>y</a>" in get_texts(page, ".curves .legendtext")

"""The real MLflow UI, in headless Chromium."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

import robust_transfer
from robust_transfer.tracking.location import how_to_see
from small import small

_PLOT = """title => {
    const card = [...document.querySelectorAll("[data-testid=experiment-view-compare-runs-card]")]
        .find(card => card.querySelector("h4")?.textContent.startsWith(title));
    const plot = card?.querySelector(".js-plotly-plot");
    if (plot?.data?.length > 1 && plot.data.every(trace => trace.x.length && trace.y.length))
        return {x: plot.data.map(t => t.x.at(-1)), y: plot.data.map(t => t.y.at(-1)),
                axis: plot.layout.yaxis.type};
}"""
_COLUMNS = {
    "clean error": "target/test/clean_error",
    "attacked error": "target/test/attacked_error",
    "certified error": "target/test/certified_error",
    "lower": "guarantee/robust_error_lower",
    "upper": "guarantee/robust_error_upper",
}


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _wait_for(url, server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None:
        try:
            return direct.open(url, timeout=5).close()
        except OSError:
            time.sleep(0.5)
    pytest.fail("the UI stopped before it answered")


def _read_the_report(page, link, result, folder):
    """The link that a run prints leads to its page, and the viewer cuts nothing off."""
    page.goto(link)
    report = page.frame_locator("iframe")
    cells = report.locator("tr.figures").first.inner_text().split()
    assert f"{100 * result.metrics['target/test/attacked_error']:.1f}" in cells
    assert report.locator(".wide").first.evaluate("box => box.scrollWidth <= box.clientWidth")
    assert report.locator(".examples img").evaluate("i => i.decode().then(() => i.naturalWidth)")
    page.screenshot(path=folder / "report.png")


def _read_the_table(page, link, best_first, folder):
    """On a first visit, when MLflow's assistant takes a quarter of the window."""
    from playwright.sync_api import expect

    page.goto(link)
    for place, result in enumerate(best_first):
        for name, key in _COLUMNS.items():
            cell = page.locator(f"[row-index='{place}'] [col-id='metrics.`{name}`']")
            expect(cell).to_be_in_viewport(ratio=0.9, timeout=120_000)
            assert float(cell.inner_text()) == pytest.approx(result.metrics[key], abs=1e-3)
    assert page.locator("[row-index='1'] a").first.inner_text().startswith("eps=0.3 ")
    page.screenshot(path=folder / "table.png")


def _read_the_charts(page, link, result, folder):
    def plot(title):
        return page.wait_for_function(_PLOT, arg=title, polling=500).json_value()

    page.goto(link)
    errors = [result.metrics[key] for key in _COLUMNS.values()][:3]
    assert plot("clean error")["x"] == pytest.approx(errors, abs=1e-3)
    bound = plot("bound/holdout/")
    sides = [result.metrics[f"bound/holdout/{side}"] for side in ("theoretical", "empirical")]
    assert bound["axis"] == "log"
    assert sorted(set(bound["y"])) == pytest.approx(sorted(sides))  # each line is drawn twice
    page.screenshot(path=folder / "charts.png")


@pytest.mark.slow
def test_every_printed_link_opens_on_the_figures_with_no_click(page, tmp_path):
    best, worst = (
        robust_transfer.run(small(threat={"eps": eps}, experiment="duel")) for eps in (0.02, 0.3)
    )
    port = _free_port()
    printed = how_to_see(best.details["link"], None).replace(":5000/", f":{port}/")
    _, charts, report = (line.split()[-1] for line in printed.splitlines()[1:])
    command = [sys.executable, "-m", "robust_transfer", "ui", "--port", str(port)]
    page.context.route("**/assistant/**", lambda route: route.abort())
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as ui:
        try:
            table = next(line for line in ui.stdout if "duel" in line).split()[-1]
            _wait_for(f"http://127.0.0.1:{port}/health", ui)
            _read_the_table(page, table, [best, worst], tmp_path)
            _read_the_charts(page, charts, best, tmp_path)
            _read_the_report(page, report, best, tmp_path)
        finally:
            os.killpg(ui.pid, signal.SIGKILL)

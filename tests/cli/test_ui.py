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
from small import small

# Metrics are two grids, of names and of values, that draw only the rows scrolled into view.
_METRIC = """key => {
    const [names, values] = [...document.querySelectorAll(".ReactVirtualized__Grid")].slice(-2);
    const cells = grid => [...grid.firstElementChild.children];
    const name = cells(names).find(cell => cell.textContent.trim() === key);
    const row = name ? cells(values).filter(cell => cell.offsetTop === name.offsetTop) : [];
    if (row.length) return row.map(cell => cell.textContent);
    const before = values.scrollTop;
    values.scrollTop += 200;
    if (values.scrollTop === before) values.scrollTop = 0;
}"""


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


def _compare_in_mlflow(page, link, results, folder):
    page.goto(link)
    for attack in results:
        row = page.get_by_role("row").filter(has_text=f"mtrl linear {attack}").first
        row.locator(".ag-selection-checkbox input").click(force=True)
    page.screenshot(path=folder / "runs.png")
    page.get_by_test_id("runs-compare-button").click()
    page.get_by_text("Comparing 2 Runs").first.wait_for()

    def values(key):
        row = page.locator("tr").filter(has=page.locator("th").get_by_text(key, exact=True)).first
        row.wait_for(state="attached")
        return [text.strip() for text in row.locator("th, td").all_text_contents()[1:]]

    assert set(values("attack.name")) == set(results)
    assert set(values("Run ID:")) == {result.run_id for result in results.values()}
    key = "target/test/attacked_loss"
    actual = [results[attack].metrics[key] for attack in values("attack.name")]
    page.screenshot(path=folder / "comparison.png")
    shown = page.wait_for_function(_METRIC, arg=key, polling=250).json_value()
    assert list(map(float, shown)) == pytest.approx(actual, abs=1e-3)


@pytest.mark.slow
def test_two_runs_are_found_compared_and_read(page, tmp_path):
    results = {
        attack: robust_transfer.run(small(attack=attack, experiment="duel"))
        for attack in ("pgd", "fgsm")
    }
    port = _free_port()
    command = [sys.executable, "-m", "robust_transfer", "ui", "--port", str(port)]
    page.context.route("**/assistant/**", lambda route: route.abort())
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as ui:
        try:
            link = next(line for line in ui.stdout if "duel" in line).split()[-1]
            _wait_for(f"http://127.0.0.1:{port}/health", ui)
            _compare_in_mlflow(page, link, results, tmp_path)
            printed = results["pgd"].details["link"].replace(":5000/", f":{port}/")
            _read_the_report(page, printed, results["pgd"], tmp_path)
        finally:
            os.killpg(ui.pid, signal.SIGKILL)

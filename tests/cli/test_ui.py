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


def test_two_runs_are_found_and_compared(page, tmp_path):
    from playwright.sync_api import expect

    results = {
        attack: robust_transfer.run(small(attack=attack, experiment="duel"))
        for attack in ("pgd", "fgsm")
    }
    port = _free_port()
    command = [sys.executable, "-m", "robust_transfer", "ui", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as ui:
        try:
            link = next(line for line in ui.stdout if "duel" in line).split()[-1]
            _wait_for(f"http://127.0.0.1:{port}/health", ui)
            page.goto(link)
            for attack in results:
                row = page.get_by_role("row").filter(has_text=f"mtrl linear {attack}").first
                row.locator("input[type=checkbox]").check(force=True)
            with page.context.expect_page() as opened:
                page.get_by_role("button", name="Compare").click()
            comparison = opened.value
            expect(comparison.get_by_text("Comparing 2 Runs")).to_be_visible(timeout=120_000)
            for result in results.values():
                expect(comparison.get_by_text(result.run_id).first).to_be_visible()
            setting = comparison.get_by_role("row").filter(has_text="attack.name").first
            assert {"pgd", "fgsm"} <= set(setting.inner_text().split())
            figure = comparison.get_by_role("row").filter(has_text="target/test/attacked_loss")
            shown = sorted(map(float, figure.first.inner_text().split()[1:]))
            actual = sorted(r.metrics["target/test/attacked_loss"] for r in results.values())
            assert shown == pytest.approx(actual, abs=1e-3)
            comparison.screenshot(path=tmp_path / "comparison.png", full_page=True)
        finally:
            os.killpg(ui.pid, signal.SIGKILL)

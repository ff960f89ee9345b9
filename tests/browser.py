"""A real dashboard server and a real Chromium, for the browser tests and the page-change benchmark."""

import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

from playwright.sync_api import expect, sync_playwright

PAGES = (
    "Overview",
    "Timeline",
    "Costs",
    "Attention",
    "Communication",
    "Copies and syncs",
    "HTA",
    "Fixes",
    "Compare",
    "Plan",
)
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_DRAWN = """title => {
  const all = selector => [...document.querySelectorAll(selector)];
  return all('[data-testid=stApp][data-test-script-state=notRunning]').length
    && all('.sp-title h1').map(heading => heading.textContent).join() === title
    && !all('[data-stale=true], [data-testid=stSkeleton]').length
    && all('[data-testid=stPlotlyChart]').every(chart => chart.querySelector('.main-svg :is(.xtick, .slice)'));
}"""
expect.set_options(timeout=60_000)


@contextmanager
def dashboard(*args, cwd):
    """Yields the server's address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "spdiag", "dashboard", *map(str, args), "--port", str(port)]
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            assert server.poll() is None, "the dashboard did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        yield browser
        browser.close()


def new_page(browser, **options):
    page = browser.new_page(**{"viewport": {"width": 1440, "height": 1000}, "reduced_motion": "reduce"} | options)
    page.set_default_timeout(120_000)
    return page


def settle(page, title):
    """Wait until the page with this title has run to its end and drawn every chart."""
    page.wait_for_function(_DRAWN, arg=title, polling=25)


def menu_link(page, title):
    return page.get_by_test_id("stSidebar").get_by_role("link").filter(has_text=re.compile(f"{title}$"))


def visit(page, title):
    menu_link(page, title).click()
    settle(page, title)


def follow(page, path, values):
    """Go to an address as Back and Forward do, which spares the time of loading Streamlit again."""
    script = "to => { history.pushState({}, '', to); dispatchEvent(new PopStateEvent('popstate')); }"
    page.evaluate(script, f"/{path}?{urlencode(values)}")


def choose(page, box, option):
    field = page.get_by_test_id("stSelectbox").filter(has_text=re.compile(f"^{box}")).locator("input")
    field.click()
    field.fill(option)
    page.get_by_role("option", name=option, exact=True).click()
    if box == "Run":  # until the server has answered, the menu still leads to the run before
        expect(page.get_by_test_id("stSidebar").get_by_test_id("stPageLink").first.locator("a")).to_have_attribute(
            "href", re.compile(re.escape(urlencode({"run": option})).replace(r"\+", r"(\+|%20)"))
        )


def main(page):
    return page.get_by_test_id("stMain")


def shows_no_error(page):
    assert page.locator(".sp-note.bad, [data-testid=stException]").all_inner_texts() == []


def open_path(page, path):
    visit(page, "Runs")
    page.get_by_label("A folder or a trace file on the server").fill(str(path))
    page.get_by_role("button", name="Open path").click()
    settle(page, "Overview")


def upload(page, *files):
    visit(page, "Runs")
    with page.expect_response(lambda response: "upload_file" in response.url):
        page.locator("input[type=file]").set_input_files(files)
    expect(page.get_by_test_id("stFileChip")).to_have_count(len(files))
    expect(page.get_by_test_id("stFileChipIconSpinner")).to_have_count(0)
    page.get_by_role("button", name="Open upload").click()

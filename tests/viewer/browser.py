"""A real Chromium, and a real JupyterLab on loopback. The benchmark uses them too."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

# Generous, since a test must not fail for being on a slow machine.
PATIENCE = float(os.environ.get("BROWSER_PATIENCE", 180))
CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_EXECUTE = """async ([code, expression]) => {
  const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
  const request = { code, silent: true, user_expressions: { value: expression } };
  return (await kernel.requestExecute(request).done).content;
}"""


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE)
        try:
            yield browser
        finally:
            browser.close()


def new_page(browser, width=1300, height=1000, **options):
    """`errors` collects its uncaught exceptions, and `requests` every URL it asks for."""
    page = browser.new_page(viewport={"width": width, "height": height}, **options)
    page.set_default_timeout(PATIENCE * 1000)
    page.errors, page.requests = [], []
    page.on("pageerror", lambda error: page.errors.append(error.stack or error.message))
    page.on("request", lambda request: page.requests.append(request.url))
    return page


def point_at(label, click=True):
    """Move to a cell's label. A drawing finds the cell by position, so labels take no events."""
    label.scroll_into_view_if_needed()
    box = label.bounding_box()
    move = label.page.mouse.click if click else label.page.mouse.move
    move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def until(read, wanted):
    deadline = time.monotonic() + PATIENCE
    while (found := read()) != wanted and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == wanted


@dataclass
class Notebook:
    page: object

    def python(self, expression="None", *, after=""):
        """Run `after` in the kernel, and give the value of an expression that is JSON data."""
        wrapped = f"__import__('IPython').display.JSON([{expression}])"
        reply = self.page.evaluate(_EXECUTE, [after, wrapped])
        reply = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return reply["data"]["application/json"][0]

    def run_cell(self, source):
        """Replace the one cell and run it. Returns its output area."""
        self.page.evaluate(
            """source => {
              const [cell] = jupyterapp.shell.currentWidget.content.widgets;
              cell.model.outputs.clear();
              cell.model.sharedModel.setSource(source);
              jupyterapp.shell.currentWidget.content.activeCellIndex = 0;
              return jupyterapp.commands.execute("notebook:run-cell").then(() => null);
            }""",
            source,
        )
        return self.page.locator(".jp-OutputArea").first

    def set_theme(self, name):
        command = "theme => { jupyterapp.commands.execute('apputils:change-theme', { theme }) }"
        self.page.evaluate(command, name)
        self.page.wait_for_selector(f'body[data-jp-theme-name="{name}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")


@contextmanager
def notebook(page, folder):
    """An empty notebook in a new JupyterLab, which keeps all of its state in `folder`."""
    folder = Path(folder)
    (folder / "work").mkdir(parents=True, exist_ok=True)
    cell = {"cell_type": "code", "id": "a", "metadata": {}, "outputs": [], "source": ""}
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    content = {"cells": [cell | {"execution_count": None}], "metadata": kernel}
    content |= {"nbformat": 4, "nbformat_minor": 5}
    (folder / "work" / "viewer.ipynb").write_text(json.dumps(content))
    with _server(folder) as (address, token):
        page.goto(f"{address}/doc/tree/viewer.ipynb?token={token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"
            " === 'idle'"
        )
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        page.evaluate("jupyterapp.shell.collapseLeft()")
        yield Notebook(page)


@contextmanager
def _server(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex(16)
    homes = ("JUPYTER_CONFIG", "JUPYTER_DATA", "JUPYTER_RUNTIME", "JUPYTERLAB_SETTINGS")
    names = [*(f"{home}_DIR" for home in homes), "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR"]
    environment = os.environ | {name: str(folder / name.lower()) for name in names}
    notices = folder / "jupyterlab_settings_dir/@jupyterlab/apputils-extension"
    notices.mkdir(parents=True, exist_ok=True)
    quiet = {"fetchNews": "false", "checkForUpdates": False}
    (notices / "notification.jupyterlab-settings").write_text(json.dumps(quiet))
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", f"--port={port}", "--ServerApp.port_retries=0"),
        f"--ServerApp.root_dir={folder / 'work'}",
        "--ServerApp.terminals_enabled=False",
        "--LanguageServerManager.autodetect=False",
        "--LabApp.news_url=None",
        "--ServerApp.tornado_settings={'page_config_data': {'buildAvailable': False}}",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--LabApp.expose_app_in_browser=True",
    ]
    log = folder / "jupyter.log"
    with log.open("w") as output:
        environment["JUPYTER_TOKEN"] = token
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        until(lambda: server.poll() is not None or _is_listening(port), True)
        assert server.poll() is None, log.read_text()
        yield f"http://127.0.0.1:{port}", token
    finally:
        server.terminate()  # it then shuts its kernel down
        try:
            server.wait(PATIENCE)
        finally:
            server.kill()


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0

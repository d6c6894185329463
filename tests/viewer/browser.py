"""Real browsers, and a real Jupyter on loopback. The benchmark uses them too."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

# Generous, since a test must not fail for being on a slow machine.
PATIENCE = float(os.environ.get("BROWSER_PATIENCE", 180))
CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_KERNEL = "jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
_EXECUTE = """async ([code, expression]) => {
  const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
  const request = { code, silent: true, user_expressions: { value: expression } };
  return (await kernel.requestExecute(request).done).content;
}"""
# anywidget gives a widget's script 2 s to load, and drops all its messages if that is missed.
_PATIENT_SIGNALS = f"""{{
  const timeout = AbortSignal.timeout.bind(AbortSignal);
  AbortSignal.timeout = (ms) => timeout(Math.max(ms, {PATIENCE * 1000}));
}}"""
# ipywidgets waits 2 s for a model, and does not look again if the page was busy all that time.
_RESTORED = """(count) => {
  const [{ node, model }] = jupyterapp.shell.currentWidget.content.widgets;
  if (node.textContent.includes("model not found")) model.outputs.fromJSON(model.outputs.toJSON());
  return node.querySelectorAll(".dv").length === count;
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
    """Move to a cell's label. A drawing finds the cell by position, so another may lie over it."""
    label.scroll_into_view_if_needed()  # this also waits until it has stopped moving
    (label.click if click else label.hover)(force=True)


def enter(box, text):
    box.fill(text)
    box.press("Enter")


def until(read, wanted):
    deadline = time.monotonic() + PATIENCE
    while (found := read()) != wanted and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == wanted


@dataclass
class Notebook:
    page: object
    address: str  # of the server, which has JupyterLab and, if it is installed, Jupyter Notebook

    def open(self, path):
        self.page.goto(f"{self.address}/{path}")
        self.wait_for_kernel()
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")
        self.page.evaluate("jupyterapp.shell.collapseLeft?.()")

    def reload(self):
        """Save, load the page again, and wait until the saved outputs have their widgets back."""
        count = self.page.locator(".dv").count()
        self.save()
        self.open("doc/tree/viewer.ipynb")
        self.page.wait_for_function(_RESTORED, arg=count, polling=200)

    @contextmanager
    def narrowed(self, width):
        """A window of this width, with the file browser open."""
        size = self.page.viewport_size
        self.page.set_viewport_size(size | {"width": width})
        self.page.evaluate("jupyterapp.shell.expandLeft()")
        try:
            yield
        finally:
            self.page.evaluate("jupyterapp.shell.collapseLeft()")
            self.page.set_viewport_size(size)

    def wait_for_kernel(self):
        self.page.wait_for_function(f"window.{_KERNEL}?.status === 'idle'")

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def kernel(self, method):
        self.page.evaluate(f"{_KERNEL}.{method}()")

    def cells(self):
        """The type and source of each."""
        cells = "jupyterapp.shell.currentWidget.content.widgets"
        return self.page.evaluate(f"{cells}.map((c) => [c.model.type, c.model.sharedModel.source])")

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
    page.add_init_script(_PATIENT_SIGNALS)
    with _server(folder) as (address, token):
        opened = Notebook(page, address)
        opened.open(f"doc/tree/viewer.ipynb?token={token}")
        yield opened


@contextmanager
def _server(folder):
    port = _free_port()
    token = secrets.token_hex(16)
    homes = ("JUPYTER_CONFIG", "JUPYTER_DATA", "JUPYTER_RUNTIME", "JUPYTERLAB_SETTINGS")
    names = [*(f"{home}_DIR" for home in homes), "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR"]
    variables = {name: str(folder / name.lower()) for name in names}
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
        "--JupyterNotebookApp.expose_app_in_browser=True",
    ]
    with _running(command, port, variables | {"JUPYTER_TOKEN": token}, folder / "jupyter.log"):
        yield f"http://127.0.0.1:{port}", token


class Firefox:
    """One tab, over WebDriver BiDi. Playwright can drive only its own build of Firefox."""

    def __init__(self, connection):
        self._connection, self.errors = connection, []
        self._call("session.new", capabilities={})
        self._call("session.subscribe", events=["log.entryAdded"])
        self._tab = {"context": self._call("browsingContext.create", type="tab")["context"]}
        size = {"width": 1300, "height": 1000}
        self._call("browsingContext.setViewport", viewport=size, **self._tab)

    def goto(self, url):
        self._call("browsingContext.navigate", url=url, wait="complete", **self._tab)

    def reload(self):
        self._call("browsingContext.reload", wait="complete", **self._tab)

    def evaluate(self, expression):
        code = f"JSON.stringify(({expression}) ?? null)"
        answer = self._call(
            "script.evaluate", expression=code, target=self._tab, awaitPromise=False
        )
        assert answer["type"] == "success", answer
        return json.loads(answer["result"]["value"])

    def text(self, selector):
        return self.evaluate(f"document.querySelector({json.dumps(selector)})?.textContent")

    def click(self, selector):
        node = f"document.querySelector({json.dumps(selector)})"
        box = self.evaluate(f"{node}.scrollIntoView(false), {node}.getBoundingClientRect()")
        x, y = int(box["x"] + box["width"] / 2), int(box["y"] + box["height"] / 2)
        steps = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._perform("pointer", [{"type": "pointerMove", "x": x, "y": y}, *steps])

    def type(self, text):
        keys = text.replace("\n", "\ue007")
        self._perform("key", [{"type": t, "value": k} for k in keys for t in ("keyDown", "keyUp")])

    def _perform(self, device, steps):
        actions = [{"type": device, "id": device, "actions": steps}]
        self._call("input.performActions", actions=actions, **self._tab)

    def _call(self, method, **params):
        self._connection.send(json.dumps({"id": 1, "method": method, "params": params}))
        while (message := json.loads(self._connection.recv()))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]


@contextmanager
def firefox(folder):
    from websocket import create_connection

    port = _free_port()
    (folder / "user.js").write_text(
        'user_pref("network.dns.disabled", true);'
    )  # so it stays offline
    command = [FIREFOX, "--headless", "--profile", folder, f"--remote-debugging-port={port}"]
    with _running(command, port, {"HOME": str(folder)}, folder / "firefox.log"):
        address = f"ws://127.0.0.1:{port}/session"
        with closing(create_connection(address, PATIENCE, suppress_origin=True)) as connection:
            yield Firefox(connection)


@contextmanager
def _running(command, port, variables, log):
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=os.environ | variables, stdout=output, stderr=output
        )
    try:
        until(lambda: process.poll() is not None or _is_listening(port), True)
        assert process.poll() is None, log.read_text()
        yield
    finally:
        process.terminate()  # Jupyter then shuts its kernel down
        try:
            process.wait(PATIENCE)
        finally:
            process.kill()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0

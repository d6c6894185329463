"""The viewer in a real JupyterLab and Chromium, and the exported page, on large checkpoints."""

import time
from pathlib import Path
from statistics import median

from benchmarks import large_metadata
from benchmarks.harness import Result, measure
from tests.viewer.browser import CHROMIUM, Notebook, chromium, new_page, notebook

_OPEN = """
import time
import dcp_inspect as di
import dcp_inspect as di
started = time.perf_counter()
ckpt = di.open({path!r})
seconds = time.perf_counter() - started
"""
# From the click until the frame after the one that shows its result.
_TIMED = """async ([kind, turn]) => {
  const frame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  const shown = () => document.querySelector(kind === "key" ? ".dv-title" : ".dv-cards").textContent
    + document.querySelector(".dv-title").dataset.key;
  const [before, started] = [shown(), performance.now()];
  if (kind === "key") {
    const rows = [...document.querySelectorAll('.dv-row:not(.dv-branch)[aria-selected="false"]')];
    rows[turn % rows.length].click();
  } else {
    const mesh = document.querySelector('[aria-label="Device mesh"]');
    const key = turn && turn % 2 === 0 ? "ArrowLeft" : "ArrowRight";  // a small mesh soon ends
    mesh.dispatchEvent(new KeyboardEvent("keydown", { key }));
  }
  while (shown() === before) {
    if (performance.now() - started > 60000) throw new Error(`Choosing a ${kind} changed nothing`);
    await new Promise((resolve) => setTimeout(resolve));
  }
  await frame();
  return performance.now() - started;
}"""
_TURNS = 11


def run(work: Path, scale: float) -> list[Result]:
    if CHROMIUM is None:
        raise SystemExit("This benchmark needs Chromium on PATH.")
    results = []
    for tensors, ranks in ((1000, 1024), (30_000, 8), (16, 4096)):
        tensors = max(8, round(tensors * scale))
        folder = large_metadata.write(work / f"viewer_{tensors}x{ranks}", tensors, ranks)
        results += measured(folder, work, f"{tensors:,} tensors × {ranks:,} ranks", ranks == 1024)
    return results


def measured(folder: Path, work: Path, name: str, has_targets: bool) -> list[Result]:
    with chromium() as browser:
        page, received = new_page(browser), []
        page.on("websocket", lambda ws: ws.on("framereceived", lambda f: received.append(len(f))))
        with notebook(page, work / f"jupyter_{folder.name}") as lab:
            opening = lab.python("seconds", after=_OPEN.format(path=str(folder)))
            received.clear()
            viewing = _first_view(lab)
            sent = sum(received) / 1e6
            key, rank = (_selection_ms(lab, kind) for kind in ("key", "rank"))
    export = measure(_export, str(folder), str(work / "viewer.html"))
    seconds, size = export.value
    first = (
        f"{viewing:.2f} s from running the cell to the drawing, with imports; open {opening:.2f} s"
    )
    turns = f"median of {_TURNS}"
    ratio, latency = (1, 120) if has_targets else (None, None)
    return [
        Result(f"viewer, {name}: first view / open", viewing / opening, "×", first, at_most=ratio),
        Result(
            f"viewer, {name}: sent to the browser", sent, "MB", "all kernel messages", at_most=2
        ),
        Result(f"viewer, {name}: another key shows", key, "ms", turns, at_most=latency),
        Result(f"viewer, {name}: another rank shows", rank, "ms", turns, at_most=latency),
        Result(f"to_html, {name}", size / 1e6, "MB", f"written in {seconds:.2f} s"),
    ]


def _first_view(lab: Notebook) -> float:
    started = time.perf_counter()
    lab.run_cell("ckpt.explore()")
    lab.page.wait_for_function("document.querySelector('.dv-figure') !== null")
    return time.perf_counter() - started


def _selection_ms(lab: Notebook, kind: str) -> float:
    times = []
    for turn in range(_TURNS):
        lab.page.wait_for_timeout(300)  # so that one turn's messages do not delay the next
        times.append(lab.page.evaluate(_TIMED, [kind, turn]))
    return median(times)


def _export(folder: str, page: str) -> tuple[float, int]:
    import dcp_inspect as di

    checkpoint = di.open(folder)
    started = time.perf_counter()
    size = checkpoint.to_html(page).stat().st_size
    return time.perf_counter() - started, size

"""Helpers for tests that start processes."""

import time

import psutil


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def running(pids):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in pids if alive(pid)]


def noted_pids(folder):
    """Ranks note a pid by creating a file of that name."""
    return [int(file.name) for file in folder.iterdir() if file.name.isdigit()]


def errors(report):
    """{(code, key)} of a report or of its `to_dict()`."""
    plain = report if isinstance(report, dict) else report.to_dict()
    return {(f["code"], f["key"]) for f in plain["findings"] if f["severity"] == "error"}

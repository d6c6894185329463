"""Messages name the commands and flags that exist there, as the real parsers say."""

import ast
import inspect
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dcp_inspect as di
from dcp_inspect import mention
from dcp_inspect.cli.common import flags_of
from dcp_inspect.cli.parsing import CommandLine
from dcp_inspect.cli.spelling import FlagSpelling

PACKAGE = Path(di.__file__).parent
COMMANDS = CommandLine().commands
OTHER_COMMAND = re.compile(r"`dcp-inspect ([^`]+)`")
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
IN_PYTHON = re.compile(
    r"\b(deep|salvage|rank|mesh|format|keys|strict)=|\b(check|scan|stats|read)\("
)


def running(words):
    return mention.spelled_by(FlagSpelling(COMMANDS, CommandLine().parse(words.split())))


def assert_names_what_exists(text, command):
    text = " ".join(text.split())
    for typed in OTHER_COMMAND.findall(text):
        other = shlex.split(typed)[0]
        assert set(FLAG.findall(typed)) <= flags_of(COMMANDS[other]).keys(), text
    rest = OTHER_COMMAND.sub("", text)
    assert set(FLAG.findall(rest)) <= flags_of(COMMANDS[command]).keys(), text
    assert not IN_PYTHON.search(rest), text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("messages")
    for name in ("run/step-1", "run/step-2", "run/step-3"):
        di.testing.copy(di.sample(), folder / name)
    di.open(folder / "run/step-2").seal()
    (folder / "run/step-2/__3_0.distcp").unlink()
    (folder / "run/step-3/.metadata").unlink()
    di.testing.set_values(di.sample(), folder / "nan", "model.norm.weight", float("nan"))
    (folder / "names.json").write_text('{"model.nrom.weight": "x"}')
    return folder


ONE_KEY = "--keys model.norm.weight"


@pytest.mark.parametrize(
    ("typed", "status", "named"),
    [
        ("summary sample", 0, "`dcp-inspect check`"),
        ("summary sample --mesh 3", 2, "leave --mesh out"),
        ("summary run", 2, "`dcp-inspect scan`"),
        ("summary run/step-3", 2, "`dcp-inspect recover`"),
        ("show sample nothing", 2, "`dcp-inspect ls`"),
        ("show sample model.norm.weight --slice x", 2, "--slice"),
        ("check sample", 0, "--deep"),
        ("check nan --deep", 1, "`dcp-inspect scan --exclude`"),
        ("seal run/step-2", 1, "did not seal"),
        ("stats sample --keys step", 2, "--keys selects"),
        ("diff sample sample --strip-prefix nothing", 2, "--strip-prefix 'nothing'"),
        ("diff sample sample --rename-file absent.json", 2, "--rename-file"),
        ("diff sample sample --rename-file names.json", 2, "--rename-file maps"),
        ("diff sample sample --rtol -1", 2, "--rtol"),
        ("scan run", 1, "step-1"),
        ("scan run --stats nothing", 2, "--stats takes"),
        (f"history run {ONE_KEY}", 1, "--keys"),
        ("export run/step-2 out", 2, "--salvage"),
        ("export sample out --rename layers.0=layers.1", 2, "--rename makes"),
        (
            "export sample out --rename layers.0=layers.1 --strip-prefix model",
            2,
            "--rename with --strip-prefix",
        ),
        ("export sample out --exclude *", 2, "--exclude leaves"),
        ("export sample out --dtype int8", 2, "--dtype"),
        ("export sample out --max-shard-size big", 2, "--max-shard-size"),
        ("export sample out --no-weights-only", 2, "--no-weights-only is for --format torch"),
        ("export sample out --format dcp --mesh 2", 2, "--placements 'Shard(0)'"),
        ("export sample out --like nan", 2, "--like"),
        ("export sample out --set model.norm.weight=1", 2, "--set"),
        ("recover run/step-3 out --like names.json", 2, "names.json"),
        ("report run/step-2", 1, "report.html"),
    ],
)
def test_a_message_names_the_flag_at_fault_and_only_what_exists(
    run, folder, monkeypatch, typed, status, named
):
    monkeypatch.chdir(folder)
    printed = run(*typed.split(), status=status)
    assert named in " ".join(printed.split())
    assert_names_what_exists(printed, typed.split()[0])


def test_one_mention_in_each_place():
    def rank():
        return mention.option("rank", of="read")

    with running("export sample out"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(rank).result() == "--rank"
        assert mention.option("mesh", of="open") == "`dcp-inspect summary --mesh`"
    with running("stats sample"):
        assert rank() == "`dcp-inspect show --rank`"
        assert mention.option("salvage", True) == "Python's salvage=True"
    assert rank() == "rank="


def test_a_checkpoints_own_text_is_never_respelled(run):
    assert "'check(deep=True)'" in run("show", "sample", "check(deep=True)", status=2)


def mentions():
    """Each use of `mention` in the package: where it is, whether in a function, and its node."""
    for file in sorted(PACKAGE.rglob("*.py")):
        text = file.read_text("utf-8")
        if "mention." not in text:
            continue
        tree = ast.parse(text)
        in_functions = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                in_functions.update(ast.walk(node))
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and re.fullmatch(r"mention\.\w+", ast.unparse(node.func)):
                yield f"{file.name}:{node.lineno}", node in in_functions, node


def test_every_mention_is_made_on_use_and_names_a_real_call():
    calls = 0
    for place, is_in_a_function, node in mentions():
        assert is_in_a_function, f"{place} would keep the spelling that it had when imported"
        if node.func.attr != "call":
            continue
        function = node.args[0].value
        name = function.rpartition(".")[2]
        real = getattr(di.Checkpoint, name, None) or getattr(di, name)
        options = [keyword.arg for keyword in node.keywords]
        assert set(options) <= inspect.signature(real).parameters.keys(), place
        with running("summary sample"):
            assert mention.call(function, **dict.fromkeys(options, ...)).startswith("`dcp-"), place
        calls += 1
    assert calls > 30


def test_no_message_spells_a_commands_call_by_hand():
    """Such a text would reach the command line in Python's spelling."""
    by_hand = re.compile(
        r"(?<![\w.])(check|seal|recover|scan|stats)\(|\b(deep|salvage|strict)=True"
    )
    only_in_python = {"live", "preflight", "training", "scenarios", "testing", "plots", "load_plan"}
    found = []
    for file in PACKAGE.rglob("*.py"):
        is_for_the_manual = file.name == "codes.py"
        if is_for_the_manual or only_in_python & set(file.relative_to(PACKAGE).parts):
            continue
        nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
            if is_text and node not in docstrings and by_hand.search(node.value):
                found.append(f"{file.name}:{node.lineno}")
    assert not found, f"use dcp_inspect.mention at {found}"


def test_the_command_line_touches_nothing_private():
    private = set()
    for file in (PACKAGE / "cli").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            is_private = isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)
            if is_private and ast.unparse(node.value) != "self":
                private.add(node.attr)
    assert private == {"_option_string_actions"}  # argparse's

"""On the command line, messages name commands and flags in place of Python's calls."""

import pytest

import dcp_inspect as di
from dcp_inspect.cli import main
from dcp_inspect.errors import UsageError


@pytest.mark.parametrize(
    ("message", "printed"),
    [
        ("Pass salvage=True, or rank=.", "Pass --salvage, or --rank."),
        ('Try weights_only=False, or format="dcp".', "Try --no-weights-only, or --format dcp."),
        ("Run check(deep=True).", "Run `dcp-inspect check --deep`."),
        ("(stats(by='shard') shows it)", "(`dcp-inspect stats --by shard` shows it)"),
        ('ckpt.export(dest, format="dcp") helps', "`dcp-inspect export --format dcp` helps"),
        ("Use recover(path) or `dcp-inspect recover`.", "Use `dcp-inspect recover`."),
        ("Seal again with overwrite=True.", "Seal again with --overwrite."),
        ("`max_shard_size` is a size", "--max-shard-size is a size"),
        ("Others are in `.findings`.", "Others are in the --json output."),
        ("Use torch.load(io.BytesIO(value), weights_only=False).", None),
        ("The ranks' key 'a deep=True check()' is in runs/rank=/mesh=4 and `.metadata`.", None),
        ("It was saved with no_dist=True; read(key, raw=True) and preflight() tell.", None),
    ],
)
def test_a_message_is_respelled(monkeypatch, capsys, message, printed):
    def refuse(*_, **__):
        raise UsageError(message)

    monkeypatch.setattr("dcp_inspect.export.run.export", refuse)
    assert main(["export", "sample", "copy"]) == 2
    assert capsys.readouterr().err == f"dcp-inspect: {printed or message}\n"


def test_a_report_has_flags_only_on_the_command_line(capsys):
    main(["check", "sample"])
    printed = capsys.readouterr().out
    assert "--deep" in printed and "deep=True" not in printed and "stats()" not in printed
    assert "deep=True" in repr(di.sample().check())

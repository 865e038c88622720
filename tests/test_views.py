"""Ranges, boundaries, and text staying text."""

import pytest
from markdown_it import MarkdownIt
from support import command, edit

from harness.results.cells import Cell, NotRun, Verdict
from harness.results.record import Comparison
from harness.views.markdown.syntax import escape
from harness.views.spans import boundaries, spans
from harness.views.terminal import print_changes

OK, ERROR, OTHER = Verdict.OK, Verdict.INPLACE_ERROR, Verdict.OTHER_ERROR


def row(verdicts):
    return [
        Cell("c", "broken", torch, "cpu", verdict, "", {}, "", None)
        if verdict
        else NotRun("c", "broken", torch, "cpu", "")
        for torch, verdict in verdicts.items()
    ]


def test_a_range_never_covers_a_release_that_did_not_run():
    entries = row({"1.1.0": OK, "1.2.0": OK, "1.4.0": OK, "1.5.1": None, "1.6.0": OK})
    assert list(map(str, spans(entries))) == ["1.1.0 to 1.2.0", "1.4.0", "1.5.1", "1.6.0"]


@pytest.mark.parametrize(
    ("verdicts", "words"),
    [
        ({"1.4.0": OK, "1.5.1": ERROR, "1.6.0": OK}, ["appears in 1.5.1", "disappears in 1.6.0"]),
        ({"1.4.0": OK, "1.5.1": None, "1.6.0": ERROR}, ["appears between 1.4.0 and 1.6.0"]),
        ({"1.7.1": ERROR, "1.8.1": OTHER}, ["gives way to another in 1.8.1"]),
        ({"1.4.0": Verdict.UNSUPPORTED, "1.5.1": ERROR}, []),
        ({"1.4.0": ERROR, "1.5.1": None}, []),
    ],
)
def test_boundaries(verdicts, words):
    assert boundaries(row(verdicts)) == words


def test_markup_stays_text_in_markdown():
    text = r"a_b _c_ __d__ *e* `f` [g](h) <i> | &amp; ~~j~~ \ k"
    table = MarkdownIt("js-default").parse(f"| x |\n| --- |\n| {escape(text)} |")
    (only,) = [token for token in table if token.type == "inline"][-1].children
    assert (only.type, only.content) == ("text", text)


def test_markup_stays_text_in_the_terminal(clone):
    edit(clone.cases / "s2cnn_einsum.py", '"title": "', r'"title": "[/bold] :smile: \x1b[2J ')
    assert "[/bold] :smile: ?[2J" in command("show", "s2cnn_einsum", cwd=clone.root).stdout


def test_show_tells_where_the_error_appears_and_what_it_says():
    shown = command("show", "spg_graphconv").stdout
    assert "error appears in 1.10.2" in shown
    assert "output 0 of AsStridedBackward0, is at version 1; expected version 0" in shown


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_the_table_prints_without_unicode(encoding):
    done = command("show", env={"PYTHONIOENCODING": encoding})
    assert done.returncode == 0
    assert "WRONG GRADIENT" in done.stdout
    assert "\\" not in done.stdout


def test_the_remembered_table_follows_the_cases_and_results(clone, empty_cache):
    def shown():
        first, again = (command("show", cwd=clone.root, env=empty_cache).stdout for _ in range(2))
        assert first == again
        return first

    assert "crash" not in shown()
    edit(clone.results / "spg_graphconv.json", '"inplace_error"', '"crash"')
    assert "crash" in shown()
    edit(clone.cases / "spg_graphconv.py", "SHARD = 16", "SHARD = 5")
    assert "crash" not in shown()


def test_releases_that_changed_alike_share_a_line(capsys):
    before = row({"1.1.0": OK, "1.2.0": OK, "1.3.1": OK, "1.4.0": OK})
    after = row({"1.1.0": ERROR, "1.2.0": ERROR, "1.3.1": OTHER, "1.4.0": ERROR})
    print_changes(map(Comparison, before, after))
    alike, single = capsys.readouterr().out.splitlines()
    assert alike.endswith("now inplace_error on 1.1.0 to 1.2.0, 1.4.0 (cpu)")
    assert single.endswith("recorded ok on 1.3.1 (cpu), now other_error on 1.3.1 (cpu)")


def test_table_deletes_and_replaces_only_what_it_wrote(clone):
    def table():
        return command("table", cwd=clone.root)

    assert table().returncode == 0
    pages = clone.root / "site/cases"
    own = ["mine.py", "notes.html", "s2cnn_einsum.py"]  # the last is an edited copy of ours
    for name in own:
        (pages / name).write_text("hours of work")
    done = table()
    assert (done.returncode, "s2cnn_einsum.py would be replaced" in done.stderr) == (2, True)

    (clone.cases / "s2cnn_einsum.py").unlink()
    assert table().returncode == 0
    assert not (pages / "s2cnn_einsum.html").exists()
    (pages.parent / ".inplace-atlas-site").write_text("")  # as the first release left it
    (pages / "spg_graphconv.html").write_text("an older page")
    assert table().returncode == 0
    assert "an older page" not in (pages / "spg_graphconv.html").read_text(encoding="utf-8")
    assert {(pages / name).read_text() for name in own} == {"hours of work"}

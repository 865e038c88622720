"""`run --watch`, driven by saving files."""

import json
import signal
import subprocess

import pytest
from support import COMMAND, eventually, finish, line_with, start, write_case

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="uses signals")


class Watching:
    def __init__(self, process):
        self.process = process

    def line(self, words):
        return line_with(words, self.process.stdout)

    def row(self):
        """The next report's verdicts for `broken`, once the releases are loaded again."""
        cells = json.loads(self.line('{"cells"'))["cells"]
        self.status = self.line("Watching")
        return [(c["case"], c["torch"], c["verdict"]) for c in cells if c["variant"] == "broken"]


@pytest.fixture
def watch(old_python, clone, traces):
    started = []

    def begin(*arguments):
        command = (*COMMAND, "run", "--watch", "--json", "--torch=1.4", "--no-cache", *arguments)
        options = {"cwd": clone.root, "env": traces.variables, "stderr": subprocess.STDOUT}
        started.append(start(*command, **options))
        return Watching(started[0])

    yield begin
    started[0].send_signal(signal.SIGINT)
    assert finish(started[0]).returncode == 130
    traces.assert_none()


def test_only_the_saved_case_runs_and_on_the_same_worker(watch, clone, traces, tmp_path):
    watching = watch()
    assert len(watching.row()) == len(clone.case_files)
    workers = traces.workers()

    path = write_case(clone.cases)
    assert watching.row() == [("tiny", "1.4.0", "ok")]
    write_case(tmp_path, broken="return {}").replace(path)  # as many editors save
    assert watching.row() == [("tiny", "1.4.0", "wrong_gradient")]
    assert len(workers) == 1
    assert traces.workers() == workers


def test_it_outlasts_a_typo_a_hang_and_a_dead_worker(watch, traces, tmp_path):
    watching = watch(write_case(tmp_path), "--timeout=600")
    watching.row()

    write_case(tmp_path, broken="return (")
    assert "does not parse" in watching.line("Error")

    write_case(tmp_path, broken="open('hanging', 'w'); time.sleep(600)")
    assert eventually(lambda: any(traces.folder.rglob("hanging")))
    write_case(tmp_path, broken="return {}")
    assert watching.row() == [("tiny", "1.4.0", "wrong_gradient")]

    (worker,) = traces.workers()
    worker.kill()
    assert eventually(lambda: not worker.is_running())
    write_case(tmp_path)
    assert watching.row() == [("tiny", "1.4.0", "ok")]


def test_releases_beyond_the_budget_run_but_are_not_kept(watch, landmark, traces, tmp_path):
    newer = landmark("1.7.1").name
    watching = watch(write_case(tmp_path), "--torch", newer, "--memory=0.25")
    watching.row()
    write_case(tmp_path, broken="return {}")
    assert watching.row() == [("tiny", torch, "wrong_gradient") for torch in ("1.4.0", newer)]
    assert "1 of 2 releases loaded" in watching.status
    (worker,) = traces.workers()
    assert worker.memory_info().rss < 0.25e9

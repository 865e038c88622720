"""The measurements. Each yields rows that set one time against another."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bench.workspace import BASELINE, COMMAND, NOX, VARIABLES, Workspace, make_workspace
from harness.environments.cache import disk_usage
from harness.environments.targets import ReleaseTarget
from harness.errors import Fault
from harness.machine.capacity import cores, in_parallel
from harness.releases import LANDMARKS, Release

QUICK_RUNS = 15  # for commands that take under a second
NO_TESTS = 5  # pytest's exit status


@dataclass(frozen=True)
class Row:
    work: str
    ours: float
    other: str
    theirs: float
    unit: str = "s"


@dataclass
class Bench:
    workspace: Workspace
    releases: Sequence[Release]

    @cached_property
    def baseline(self) -> float:
        return self.workspace.seconds(*BASELINE, "-s", "installed")

    @cached_property
    def uncached(self) -> float:
        return self.workspace.seconds(*self._run, "--no-cache")

    def run(self) -> Iterator[Row]:
        work = "`run --no-cache`"
        yield Row(work, self.uncached, "baseline", self.baseline)
        parallel = self.workspace.seconds(*BASELINE, "-s", "installed", f"-j{cores()}")
        yield Row(work, self.uncached, "baseline with `nox -j`", parallel)
        yield Row(work, self.uncached, "floor: only `import torch`", self._floor())

    def cached(self) -> Iterator[Row]:
        self.workspace.seconds(*self._run)
        yield Row("`run`, nothing changed", self._quick(*self._run), "baseline", self.baseline)

    def watch(self) -> Iterator[Row]:
        with subprocess.Popen(
            [*self._run, "--watch", "--json"],
            cwd=self.workspace.root,
            env=VARIABLES,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as watching:
            assert watching.stdout
            try:
                saves = [
                    self._save(path, watching.stdout) for path in self.workspace.case_files[:5]
                ]
                loaded = _line_starting("Watching", watching.stdout).partition(". Ctrl")[0]
            finally:
                watching.terminate()
        work = f"`run --watch`, slowest of {len(saves)} saves{loaded.removeprefix('Watching')}"
        yield Row(work, max(saves), "baseline", self.baseline)

    def fronts(self) -> Iterator[Row]:
        seconds, other = self.workspace.seconds, "`run --no-cache` plus that front's start-up"
        sessions = [f"matrix(device='cpu', torch='{r.version}')" for r in self.releases]
        start_up = self._quick(*NOX, "--list", "-s", *sessions)
        yield Row(
            "`nox -s matrix`", seconds(*NOX, "-s", *sessions), other, self.uncached + start_up
        )
        tests = "tests/test_regression.py"
        pytest = (sys.executable, "-m", "pytest", "-nauto", tests, *self._torches, "-k")
        start_up = min(seconds(*pytest, "no_such_test", status=NO_TESTS) for _ in range(2))
        ours = seconds(*pytest, "test_verdict_is_as_recorded")
        yield Row("`pytest -n auto`, verdicts only", ours, other, self.uncached + start_up)

    def start(self) -> Iterator[Row]:
        bare = self._quick(sys.executable, "-c", "pass")
        for argument in ("show", "--help"):
            yield Row(f"`{argument}`", self._quick(COMMAND, argument), "bare Python start", bare)

    def install(self) -> Iterator[Row]:
        cases = len(self.workspace.case_files)
        fresh = make_workspace(self.workspace.root.with_name("install"), cases, LANDMARKS)
        cache, venvs = fresh.root / "cache", fresh.root / "venvs"
        ours = fresh.seconds(*NOX, INPLACE_ATLAS_CACHE=str(cache))
        sessions = [f"pip-{release.version}" for release in LANDMARKS]
        theirs = fresh.seconds(*BASELINE, f"--envdir={venvs}", "-s", *sessions)
        work, other = "`nox` from an empty cache", "nox with pip"
        yield Row(work, ours, other, theirs)
        yield Row(f"{work}: disk", disk_usage(cache) / 1e9, other, disk_usage(venvs) / 1e9, "GB")

    def warm_up(self) -> None:
        """Writes each torch's bytecode, and reads its files into the system's cache."""
        self.workspace.seconds(*self._run, "--no-cache", self.workspace.case_files[0].stem)

    @property
    def _torches(self) -> list[str]:
        return [f"--torch={release.version}" for release in self.releases]

    @property
    def _run(self) -> list[str]:
        return [COMMAND, "run", *self._torches]

    def _quick(self, *arguments: str) -> float:
        return statistics.median(self.workspace.seconds(*arguments) for _ in range(QUICK_RUNS))

    def _floor(self) -> float:
        pythons = [str(ReleaseTarget(release).environment().python) for release in self.releases]
        start = time.perf_counter()
        # Without the interpreter's shutdown, which is slow, and which the worker skips too.
        script = "import os, torch; os._exit(0)"
        in_parallel(lambda python: self.workspace.seconds(python, "-c", script), pythons)
        return time.perf_counter() - start

    def _save(self, case: Path, output: Iterator[str]) -> float:
        _line_starting("Watching", output)
        start = time.perf_counter()
        with case.open("a") as file:
            file.write(f"EDITED = {time.time_ns()}\n")
        cells = json.loads(_line_starting("{", output))["cells"]
        seconds = time.perf_counter() - start
        if len({cell["torch"] for cell in cells if not cell["cached"]}) < len(self.releases):
            raise Fault(f"Saving {case.name} did not run it on every release.")
        return seconds


def _line_starting(start: str, output: Iterator[str]) -> str:
    for line in output:
        if line.startswith(start):
            return line
    raise Fault("`run --watch` ended by itself.")

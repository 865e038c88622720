"""A real file system that can be made full: a tmpfs in a mount namespace of its own."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest
from support import run, start


class Disk:
    def __init__(self, path, holder):
        self.path = path  # as commands run with `inside` see it
        self.seen = Path(f"/proc/{holder}/root{path}")  # as the test sees it
        self._enter = ("nsenter", f"-t{holder}", "-U", "-m", "--preserve-credentials")

    def inside(self, *arguments, cwd, **options):
        return run(*self._enter, "env", "-C", cwd, *arguments, **options)

    def resize(self, limits):
        done = self.inside(
            "mount", "-t", "tmpfs", "-o", f"remount,{limits}", "-", self.path, cwd="/"
        )
        assert done.returncode == 0, done.stderr

    def leave_free(self, size):
        self.resize(f"size={shutil.disk_usage(self.seen).used + size}")


@contextlib.contextmanager
def mounted(path):
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs unshare and nsenter")
    path.mkdir()
    script = 'mount -t tmpfs -o size=4g tmpfs "$0" && echo mounted && cat'
    with start("unshare", "-rm", "sh", "-c", script, path, stdin=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip(f"cannot mount a tmpfs here: {holder.stderr.read()}")
        yield Disk(path, holder.pid)

"""Calls uv."""

import functools
import os
from pathlib import Path

from harness.errors import Fault


@functools.cache
def uv_executable() -> str:
    from uv import find_uv_bin

    return find_uv_bin()


def run_uv(*arguments: str | Path, folder: Path, stdin: str = "", **variables: str) -> str:
    """Run in `folder`, so that the settings of whatever project the user stands in stay out."""
    from harness.machine import processes

    command = [uv_executable(), "--quiet", "--color=never", *arguments]
    done = processes.run(command, {**os.environ, **variables}, folder, stdin)
    if done.returncode:
        raise Fault(f"uv failed: {' '.join(done.stderr.split()) or f'status {done.returncode}'}")
    return done.stdout

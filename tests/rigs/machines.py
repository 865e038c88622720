"""Makes this machine like those that users have. What it can do is found without the harness."""

import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

RESTRICT = (sys.executable, Path(__file__).with_name("restrict.py"))
PLAIN_USER = ("unshare", "--user", "--map-user=1000", "--map-group=1000")
NO_PROTECTION = (*RESTRICT, "unshare,landlock") if sys.platform == "linux" else ()


@functools.cache
def has_overlays():
    if sys.platform != "linux" or not shutil.which("unshare"):
        return False
    with tempfile.TemporaryDirectory() as folder:
        mount = "mkdir l u w && mount -t overlay -o lowerdir=l,upperdir=u,workdir=w,userxattr - l"
        command = [*PLAIN_USER, "unshare", "-rm", "sh", "-c", mount]
        return not subprocess.run(command, cwd=folder, capture_output=True).returncode


@functools.cache
def can_refuse():
    if sys.platform == "linux":
        return ctypes.CDLL(None).syscall(444, None, 0, 1) >= 3  # Landlock's version
    return bool(shutil.which("sandbox-exec"))


def can_protect():
    return has_overlays() or can_refuse()


def prefix_for(machine):
    """What to put before a command, and the protection that it should then choose."""
    protection = machine.partition(" ")[0]
    if not (has_overlays() if protection == "view" else can_refuse()):
        pytest.skip(f"this machine cannot give a {protection}")
    prefixes = {
        "view": (),
        "view as a plain user": PLAIN_USER,
        "mirror": (*RESTRICT, "unshare") if sys.platform == "linux" else (),
        # As on Ubuntu 24.04, where a namespace can be made and is of no use.
        "mirror after a failed mount": (*RESTRICT, "move_mount") if sys.platform == "linux" else (),
    }
    return prefixes[machine], protection


def with_volume(source, target):
    """Mounts a folder inside another, as `docker run -v` does. Those after it cannot unmount it."""
    if not has_overlays():
        pytest.skip("cannot mount a volume here")
    script = 'mount --bind "$0" "$1" && shift && exec "$@"'
    return ("unshare", "-rm", "sh", "-c", script, source, target)

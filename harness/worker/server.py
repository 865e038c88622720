"""Imports torch once, then runs each job in a process of its own."""

import contextlib
import gc
import os
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from .bytecode import survive_damaged_bytecode
from .channel import Channel, Message


def serve(device: str, scratch: str) -> None:
    channel = Channel()
    survive_damaged_bytecode()
    gc.disable()  # importing makes many objects and little garbage
    try:
        from . import build

        description = build.describe(device)
        unusable = build.prepare(device)
    except Exception as error:
        channel.send({"no_torch": f"{type(error).__name__}: {error}"})
        return
    from .variants import run_functions

    if hasattr(gc, "freeze"):
        gc.freeze()  # or each child's collector copies every page that it scans
    gc.enable()
    # CUDA does not survive a fork, and outside Linux neither do the system's libraries.
    forks = device == "cpu" and sys.platform == "linux"
    channel.send({"build": description, "unusable": unusable})

    def run_and_exit(job: Message, folder: str) -> None:
        try:
            _confine(folder)
            ours = os.getpid()
            for reply in run_functions(job, device):
                if os.getpid() != ours:  # the case forked: a second reply would pass for the next
                    break
                channel.send(reply)
        except BaseException:
            channel.send({"worker_error": traceback.format_exc()})
        finally:
            os._exit(0)

    for number, job in enumerate(channel.jobs()):
        folder = str(Path(scratch, str(number)))
        if not (forks and job["may_fork"]):
            run_and_exit(job, folder)
        child = os.fork()
        if not child:
            os.setpgid(0, 0)
            run_and_exit(job, folder)
        status = os.waitpid(child, 0)[1]
        with contextlib.suppress(OSError):
            os.killpg(child, signal.SIGKILL)  # whatever the case started and left running
        shutil.rmtree(folder, ignore_errors=True)
        died = os.WIFSIGNALED(status)
        channel.send({"exit": -os.WTERMSIG(status) if died else os.WEXITSTATUS(status)})


def _confine(folder: str) -> None:
    Path(folder).mkdir()
    os.chdir(folder)
    tempfile.tempdir = os.environ["TMPDIR"] = folder
    # If memory runs out, Linux kills a case, and not the host or the user's editor.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_bytes(b"1000")

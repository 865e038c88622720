"""What every kind of protection is given, and what it gives back."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

KERNEL = Path(__file__).with_name("kernel.py")
SHARED_MEMORY = Path("/dev/shm")

ADDED, CHANGED, DELETED = "added", "changed", "deleted"
Change = tuple[str, Path]


@dataclass(frozen=True)
class Places:
    """Where a script works. No path holds a link."""

    here: Path
    script_folders: Sequence[Path]
    named: Sequence[Path]  # the folders that its arguments lead to

    @classmethod
    def of(cls, script: Path, arguments: Sequence[str]) -> "Places":
        values = (argument.rpartition("=")[2] for argument in arguments)
        named = [nearest_folder(value) for value in values if value]
        return cls(Path.cwd().resolve(), [script.parent.resolve(), script.resolve().parent], named)

    @property
    def working(self) -> list[Path]:
        return list(dict.fromkeys([self.here, *self.script_folders]))


@dataclass(frozen=True)
class Stage:
    """How to start one run of a script."""

    cwd: Path
    prefix: Sequence[str | Path] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    mirror: str = ""  # what stands before each of the user's paths, as the script sees them
    changes: Callable[[], Iterator[Change]] = lambda: iter(())  # once the run has ended


def kernel_prefix(scratch: Path, **plan: object) -> list[str | Path]:
    (scratch / "plan").write_text(json.dumps(plan, default=str))
    return [sys.executable, "-I", "-S", KERNEL, scratch / "plan"]


def nearest_folder(path: str | Path) -> Path:
    real = Path(os.path.realpath(os.path.expanduser(path)))
    return next(folder for folder in (real, *real.parents) if os.path.isdir(folder))


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """In order of name. None if the folder is gone or closed to us."""
    with contextlib.suppress(OSError), os.scandir(folder) as found:
        return sorted(found, key=lambda entry: entry.name)
    return []


def entries_within(folder: str | Path, most: int) -> list[os.DirEntry[str]] | None:
    """Those at any depth, or None as soon as there are more than `most`."""
    found: list[os.DirEntry[str]] = []
    waiting = [folder]
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as listing:
            for entry in listing:
                found.append(entry)
                if len(found) > most:
                    return None
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
    return found

"""For a kernel that can only refuse writes: a scratch mirror of the folders that a script works in.

The mirror's folders are real and its files are links. So new files land in the mirror, and a write
to an old file follows the link and is refused.
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.errors import Fault
from harness.protection.stage import (
    ADDED,
    CHANGED,
    DELETED,
    SHARED_MEMORY,
    Change,
    Places,
    Stage,
    entries,
    entries_within,
    kernel_prefix,
)

# A larger subfolder is one link, and takes no new files. It is all or nothing, because `os.walk`
# would pass over a link further down, and the script would miss some of its data.
FOLDER_ENTRIES = 5_000
ALL_ENTRIES = 50_000
LINKED_WHOLE = ".git"  # git does not accept a link for HEAD


def stage_mirror(places: Places, scratch: Path, writable: Sequence[Path]) -> Stage:
    for folder in (*places.working, *places.named):
        if folder.is_relative_to(SHARED_MEMORY):
            raise Fault(f"{folder} is in shared memory, which has to stay writable")
    mirror, temporary = Mirror(places.working, scratch / "m"), scratch / "t"
    temporary.mkdir()
    allowed = [mirror.root, temporary, *writable]
    if sys.platform == "darwin":
        prefix = _sandbox_prefix(allowed)
    else:
        prefix = kernel_prefix(scratch, writable=[*allowed, SHARED_MEMORY])
    cwd = mirror.place_of(places.here)
    variables = {"TMPDIR": str(temporary), "PWD": str(cwd)}
    return Stage(cwd, prefix, variables, str(mirror.root), mirror.changes)


def _sandbox_prefix(allowed: Sequence[Path]) -> list[str | Path]:
    names = {f"FOLDER{number}": folder for number, folder in enumerate([*allowed, Path("/dev")])}
    folders = " ".join(f'(subpath (param "{name}"))' for name in names)
    profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {folders})"
    values = [word for name, folder in names.items() for word in ("-D", f"{name}={folder}")]
    return ["/usr/bin/sandbox-exec", *values, "-p", profile]


class Mirror:
    """It begins at the file system's root, so that `../data` leads where it always did."""

    def __init__(self, working: Sequence[Path], root: Path) -> None:
        self.root, self._working = root, working
        self._on_the_way = {step for folder in working for step in (folder, *folder.parents)}
        self._entries_left = ALL_ENTRIES
        self._made: dict[Path, dict[str, tuple[int, int]]] = {}
        self._fill(Path("/"), whole=False)

    def place_of(self, real: Path) -> Path:
        return Path(f"{self.root}{real}")

    def changes(self, real: Path = Path("/")) -> Iterator[Change]:
        made, now = self._made[real], self._stamps(real)
        yield from ((DELETED, real / name) for name in made if name not in now)
        for name, stamp in now.items():
            if name not in made:
                yield ADDED, real / name
            elif real / name in self._made:
                yield from self.changes(real / name)
            elif stamp != made[name]:
                yield CHANGED, real / name

    def _fill(self, real: Path, whole: bool) -> None:
        (folder := self.place_of(real)).mkdir()
        is_working = any(map(real.is_relative_to, self._working))
        for entry in entries(real):
            place = os.path.join(folder, entry.name)
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if entry.is_symlink():
                    os.symlink(os.readlink(entry), place)
                elif entry.is_dir() and Path(entry) in self._on_the_way:
                    continue
                elif entry.is_dir() and (whole or (is_working and self._fits(entry))):
                    self._fill(Path(entry), whole=True)
                # A copy, so that what a script puts beside its resolved `__file__` lands here too.
                elif is_working and entry.name.endswith(".py") and entry.is_file():
                    shutil.copy2(entry, place)
                else:
                    os.symlink(entry.path, place)
        # Apart from the listing, because a folder on the way may be closed to listing.
        for step in self._on_the_way:
            if step.parent == real != step:
                self._fill(step, whole=False)
        self._made[real] = self._stamps(real)

    def _fits(self, folder: os.DirEntry[str]) -> bool:
        if folder.name == LINKED_WHOLE or self.root.is_relative_to(folder.path):
            return False
        found = entries_within(folder.path, min(FOLDER_ENTRIES, self._entries_left))
        self._entries_left -= len(found or [])
        return found is not None

    def _stamps(self, real: Path) -> dict[str, tuple[int, int]]:
        found = {e.name: e.stat(follow_symlinks=False) for e in entries(self.place_of(real))}
        return {name: (status.st_ino, status.st_mtime_ns) for name, status in found.items()}

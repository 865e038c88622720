"""An overlay refuses to rename an old folder, or to rename into another overlay. This copies then,
as `mv` does. It protects nothing: it only lets more scripts run in the private view."""

import errno
import os
import pathlib
import shutil
from typing import Any, Callable

from .patching import BuiltIn


def copy_where_renaming_fails() -> None:
    replaced = {name: BuiltIn(os, name, _rename) for name in ("rename", "replace")}
    vars(os).update(replaced)
    accessor = getattr(pathlib, "_normal_accessor", None)  # before 3.11 it keeps its own
    if accessor:
        vars(accessor).update(replaced)


def _rename(rename: Callable[..., None], src: Any, dst: Any, **folders: Any) -> None:
    try:
        return rename(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or folders:
            raise
    source, target = (pathlib.Path(os.fsdecode(path)) for path in (src, dst))
    is_folder = source.is_dir() and not source.is_symlink()
    if os.path.lexists(target):
        (target.rmdir if is_folder else target.unlink)()
    if is_folder:
        shutil.copytree(source, target, symlinks=True)
        return shutil.rmtree(source)
    shutil.copy2(source, target, follow_symlinks=False)
    return source.unlink()

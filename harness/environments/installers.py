"""Loads what only installing needs, so that a machine without it can still use --python."""

import functools
import importlib
import threading

from harness.environments.uv import uv_executable
from harness.errors import BadInput

# First uses, as of `sysconfig`, are not thread-safe.
_loading = threading.Lock()


def load_installers() -> None:
    with _loading:
        _load()


@functools.cache
def _load() -> None:
    try:
        for name in ("asyncio", "filelock", "rattler", "harness.environments.libraries"):
            importlib.import_module(name)
        uv_executable()
    except ImportError as error:
        raise BadInput(
            f"Cannot install torch: {error}. Install inplace-atlas with its dependencies, "
            "or use --python PATH."
        ) from None

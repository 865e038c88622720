"""The caches of torch, Triton and Hugging Face: all that a protected script really writes."""

import atexit
import contextlib
import getpass
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

INDUCTOR = "TORCHINDUCTOR_CACHE_DIR"
# Each of these names a folder that is a cache as a whole.
OWN_FOLDERS = (
    "HF_ASSETS_CACHE", "HF_DATASETS_CACHE", "HF_HUB_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE",
    "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "TRITON_CACHE_DIR", INDUCTOR,
)  # fmt: skip


def cache_folders(variables: Mapping[str, str], working: Sequence[Path]) -> list[Path]:
    """Those that are missing are made, and taken away at the end if they are still empty."""

    def folder(name: str, default: Path) -> Path:
        return Path(os.path.realpath(os.path.expanduser(variables.get(name) or default)))

    home = folder("HOME", Path("~"))
    base = folder("XDG_CACHE_HOME", home / ".cache")
    extensions = (home / "Library/Caches" if psutil.MACOS else base) / "torch_extensions"
    # Only named parts, because people keep files of their own in TORCH_HOME and HF_HOME.
    parts = [
        (folder("TORCH_HOME", base / "torch"), ["hub", "kernels"]),
        (folder("HF_HOME", base / "huggingface"), ["assets", "datasets", "hub", "modules", "xet"]),
        (folder("TORCH_EXTENSIONS_DIR", extensions), [""]),
        (Path(variables.get("TRITON_HOME") or home, ".triton").resolve(), [""]),
        *((folder(name, base), [""]) for name in OWN_FOLDERS if variables.get(name)),
    ]
    users = [*working, home, Path(tempfile.gettempdir()).resolve()]
    return [
        cache
        for root, names in parts
        if not any(own.is_relative_to(root) for own in users)  # as with HF_HOME=.
        for cache in ((root / name).resolve() for name in names)
        if not any(own.is_relative_to(cache) for own in users) and _make(cache)
    ]


def inductor_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Torch's compiler keeps its cache in the temporary folder, which may not be the script's."""
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        usual = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        if usual.is_dir() and INDUCTOR not in variables:
            return {INDUCTOR: str(usual)}
    return {}


def _make(cache: Path) -> bool:
    with contextlib.suppress(OSError):
        for folder in (*reversed(cache.parents), cache):
            if not folder.is_dir():
                folder.mkdir(exist_ok=True)
                atexit.register(_remove_if_empty, folder)
        return True
    return False


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()

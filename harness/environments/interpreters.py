"""Gets CPython from conda-forge, which still has the versions that old torch needs."""

import os
import tempfile
from pathlib import Path

from harness.environments.cache import BuiltFolder, cache_folder
from harness.environments.seal import Seal
from harness.errors import Fault
from harness.progress import say

DOWNLOAD_BYTES = 80_000_000  # the largest of them, with its libraries


def interpreter_folder(version: str) -> BuiltFolder:
    return BuiltFolder(cache_folder() / "pythons" / version, version)


def interpreter_path(version: str) -> Path:
    return interpreter_folder(version).path / ("python.exe" if os.name == "nt" else "bin/python")


def get_interpreter(version: str) -> Seal:
    """Install it unless it is intact. Environments link to it, so they outlast a repair."""
    folder = interpreter_folder(version)
    return folder.get(lambda: _install(version, folder.path), "conda-forge").seal


def _install(version: str, folder: Path) -> None:
    import asyncio

    import rattler

    async def solve_and_install(downloads: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            [f"python =={version} *_cpython"],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, folder, cache_dir=downloads, show_progress=False)

    say(f"Python {version}: downloading from conda-forge")
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as downloads:
        try:
            asyncio.run(solve_and_install(Path(downloads)))
        except Exception as error:  # rattler's errors share no narrower base
            reason = " ".join(str(error).split())
            raise Fault(f"could not get Python {version} from conda-forge: {reason}") from None

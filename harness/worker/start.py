"""`python start.py MODULE ARGUMENTS...`. Nothing of ours is installed where it runs."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

PACKAGE = "inplace_atlas_worker"


def load(module: str) -> Any:
    here = Path(__file__).resolve().parent
    # Our module names must not shadow those that torch or a case imports.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location(PACKAGE, str(here / "__init__.py"))
    assert spec is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{PACKAGE}.{module}")


if __name__ == "__main__":
    load(sys.argv[1]).serve(*sys.argv[2:])
elif __name__ == "child":  # of a user's script: see scripts/on_path
    load("scripts.main").join()

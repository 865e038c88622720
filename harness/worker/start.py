"""`python start.py DEVICE SCRATCH MODE`. Nothing of ours is installed where it runs."""

import importlib
import importlib.util
import sys
from pathlib import Path

PACKAGE = "inplace_atlas_worker"

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    # Our module names must not shadow those that torch or a case imports.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location(PACKAGE, str(here / "__init__.py"))
    assert spec is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(PACKAGE + ".server").serve(*sys.argv[1:])

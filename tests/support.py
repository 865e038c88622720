"""Helpers that several test files share."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness.atlas import Atlas
from harness.cases import select_cases
from harness.environments.platforms import RECORDED_PLATFORM, this_platform
from harness.errors import BadInput

ROOT = Path(__file__).resolve().parent.parent
ATLAS = Atlas(ROOT)
try:
    CASES = select_cases(ATLAS)
except BadInput:  # target_options reports it
    CASES = []

records = pytest.mark.skipif(
    this_platform() != RECORDED_PLATFORM, reason="nothing is recorded here"
)

TINY_CASE = '''\
"""The gradient of a sum of squares."""
import os, signal, sys, time
import torch

CASE = {{
    "title": "tiny",
    "mechanism": "saved-output-overwritten",
    "reports": [],
    "sizes": {{"n": (3, 5)}},{metadata}
}}

def right(device, sizes):
    x = torch.arange(1.0, sizes["n"] + 1, device=device).requires_grad_()
    (x * x).sum().backward()
    return {{"x": x.grad}}

def broken(device, sizes):
    good = right(device, sizes)
{broken}

def fixed(device, sizes):
    return right(device, sizes)

def reference(device, sizes):
    good = {{"x": 2 * torch.arange(1.0, sizes["n"] + 1, device=device)}}
{reference}
'''


def write_case(folder, broken="return good", reference="return good", metadata=""):
    """A case whose `broken` and `reference` end in the given code, with `good` at hand."""
    path = folder / "tiny.py"
    bodies = {"broken": broken, "reference": reference}
    indented = {key: textwrap.indent(body, "    ") for key, body in bodies.items()}
    path.write_text(TINY_CASE.format(metadata=metadata, **indented), encoding="utf-8")
    return path


def run(*arguments, cwd=ROOT, env=None):
    variables = {**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})}
    # A nested nox or pytest is a new one, and not part of the one that runs these tests.
    for name in list(variables):
        if name.startswith("PYTEST_") or name == "FORCE_COLOR":
            del variables[name]
    return subprocess.run(
        list(map(str, arguments)), cwd=cwd, env=variables, capture_output=True, encoding="utf-8"
    )


def module(name, *arguments, **options):
    return run(sys.executable, "-m", name, *arguments, **options)


def command(*arguments, **options):
    return module("harness", *arguments, **options)


def verdicts(done):
    """From --json output: {(case, variant, torch): verdict}."""
    cells = json.loads(done.stdout)["cells"]
    return {(cell["case"], cell["variant"], cell["torch"]): cell["verdict"] for cell in cells}


def under_torch(environment, script, *arguments):
    """Run a script of tests/under_torch, and return the JSON that it prints."""
    path = ROOT / "tests" / "under_torch" / script
    done = subprocess.run(
        [environment.python, path, *arguments],
        env=environment.variables("cpu"),
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


def snapshot(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    return {path: path.read_bytes() for path in files if path.name != ".results.lock"}

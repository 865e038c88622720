"""The result cache: what hits, what misses, and who never asks it."""

import json
import shutil

import pytest
from support import COMMAND, edit, module, run, write_case

from harness.cases.case import load_case

# Its message differs on every real run, so a hit cannot pass for one.
UNREPEATABLE = "raise ValueError(os.urandom(8).hex())"


@pytest.fixture
def tiny(site):
    path = write_case(site.clone.cases, broken=UNREPEATABLE)
    write_case(site.clone.cases, name="other")
    return path


def cells(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)["cells"]


def hits(site, *arguments, **variables):
    done = site.run("tiny", "other", "--json", *arguments, **variables)
    return {cell["case"] for cell in cells(done) if cell["cached"]}


def test_a_hit_is_marked_and_runs_nothing(site, tiny):
    first, second = (cells(site.run("tiny", "--json")) for _ in range(2))
    assert [cell["cached"] for cell in first + second] == [False, False, True, True]
    assert first[0]["message"] == second[0]["message"]
    shown = site.run("tiny")
    assert "other error *" in shown.stdout
    assert "2 are cached" in shown.stdout
    assert shown.stderr == ""


def test_whatever_can_change_a_verdict_is_a_miss(site, tiny):
    both = {"tiny", "other"}
    assert hits(site) == set()
    assert hits(site, TERM="another", SSH_TTY="another") == both

    edit(tiny, "import torch\n", "import torch  # a message may quote a comment\n")
    assert hits(site) == {"other"}

    edit(site.clone.root / "harness/worker/rounding.py", "1e-9", "1e-8")
    assert hits(site) == set()
    assert hits(site) == both

    stored = site.install / "inplace-atlas/results/other"
    edit(stored, '"ok"', '"crash"')
    assert hits(site) == {"tiny"}

    shutil.rmtree(site.install)
    assert hits(site) == set()
    assert hits(site, MKL_CBWR="COMPATIBLE") == set()


def test_recording_the_suite_and_own_interpreters_never_use_it(site, tiny, tmp_path):
    assert hits(site, "--no-cache") == set()
    assert hits(site) == set()  # so --no-cache wrote nothing
    assert hits(site, "--no-cache") == set()
    assert hits(site, "--record") == set()
    assert hits(site, "--shard", tmp_path / "shard.json") == set()

    options = {"cwd": site.clone.root, "env": site.variables}
    python = site.install / "bin/python"
    own = cells(run(*COMMAND, "run", "tiny", "--python", python, "--json", **options))
    assert not own[0]["cached"]

    remembered = cells(site.run("tiny", "--json"))[0]["message"]
    edit(site.clone.results / "tiny.json", "other_error", "crash")
    suite = module(
        "pytest", "tests/test_regression.py", "--torch=1.4", "-k", "tiny-broken", **options
    )
    assert "now other_error" in suite.stdout
    assert remembered not in suite.stdout

    (site.clone.results / "tiny.json").unlink()
    assert run(*COMMAND, "envs", "register", "1.4", python, **options).returncode == 0
    assert hits(site) == set()


def test_faults_and_cases_that_read_outside_are_not_kept(site, tmp_path):
    factor = tmp_path / "factor.txt"
    scaled = f"return {{'x': good['x'] * float(open({str(factor)!r}).read())}}"
    write_case(site.clone.cases, broken=scaled)
    write_case(site.clone.cases, broken="os.kill(os.getpid(), 9)", name="other")
    for text, verdict in [("1", "ok"), ("2", "wrong_gradient")]:
        factor.write_text(text)
        found = json.loads(site.run("tiny", "other", "--json").stdout)["cells"]
        assert [cell["cached"] for cell in found] == [False] * 3
        assert found[0]["verdict"] == verdict


@pytest.mark.parametrize(
    ("code", "self_contained"),
    [
        ("import numpy.linalg, tempfile; torch.einsum('...i->...', good['x'])", True),
        ("open('scratch.pt', 'w')", True),
        ("import my_model", False),
        ("from os import getenv", False),
        ("os.environ.get('A')", False),
        ("open(os.path.dirname(__file__))", False),
        ("torch.load('~/weights.pt')", False),
        (r"torch.load(r'C:\weights.pt')", False),
        ("torch.hub.load_state_dict_from_url('https://example.org/w.pt')", False),
    ],
)
def test_self_contained(tmp_path, code, self_contained):
    path = write_case(tmp_path, broken=code)
    edit(path, '"reports": []', '"reports": ["https://example.org"]')
    assert load_case(path).self_contained == self_contained

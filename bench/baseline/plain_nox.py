"""The baseline's noxfile: one session for each release, which calls pytest."""

import json
from pathlib import Path

import nox

# By release: its installed "python", the folder with "pytest" for it, and a bare "interpreter".
RELEASES = json.loads(Path(__file__).with_name("releases.json").read_bytes())
# The pip of Python 3.7 takes the newest, unless the index says which Python that needs.
FOR_OLD_PIP = "typing-extensions<4.8; python_version<'3.8'"


def test(session: nox.Session, python: str, torch: str) -> None:
    variables = {"RELEASE": torch, "PYTHONPATH": RELEASES[torch]["pytest"]}
    session.run(python, "-m", "pytest", "-q", "-c", "pytest.ini", "test_cases.py", env=variables)


@nox.session(python=False, allow_parallel=True)
@nox.parametrize("torch", list(RELEASES), ids=list(RELEASES))
def installed(session: nox.Session, torch: str) -> None:
    test(session, RELEASES[torch]["python"], torch)


def add_pip_session(torch: str) -> None:
    @nox.session(name=f"pip-{torch}", python=RELEASES[torch]["interpreter"], venv_backend="venv")
    def with_pip(session: nox.Session) -> None:
        # Without pip's cache, which would be more disk on the baseline's side.
        session.install("--no-cache-dir", f"torch=={torch}", "numpy", FOR_OLD_PIP)
        test(session, "python", torch)


for release in RELEASES:
    add_pip_session(release)

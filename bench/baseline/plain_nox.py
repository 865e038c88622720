"""The baseline's noxfile: one session for each release, which calls pytest."""

import json
from pathlib import Path

import nox

# By release: its installed "python", the folder with "pytest" for it, and a bare "interpreter".
RELEASES = json.loads(Path(__file__).with_name("releases.json").read_bytes())
PYTEST = ("-m", "pytest", "-q", "-c", "pytest.ini", "test_cases.py")


@nox.session(python=False, allow_parallel=True)
@nox.parametrize("torch", list(RELEASES), ids=list(RELEASES))
def installed(session: nox.Session, torch: str) -> None:
    variables = {"RELEASE": torch, "PYTHONPATH": RELEASES[torch]["pytest"]}
    session.run(RELEASES[torch]["python"], *PYTEST, env=variables)


def add_pip_session(torch: str) -> None:
    @nox.session(name=f"pip-{torch}", python=RELEASES[torch]["interpreter"], venv_backend="venv")
    def with_pip(session: nox.Session) -> None:
        # Without pip's cache, which would be more disk on the baseline's side.
        session.install("--no-cache-dir", f"torch=={torch}", "numpy", "pytest<8")
        session.run("python", *PYTEST, env={"RELEASE": torch})


for release in RELEASES:
    add_pip_session(release)

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from uv import find_uv_bin

from core_hooks.testing import Conformance
from core_hooks.testing.session import Session

IN_SERVER = Path(__file__).with_name("in_server.py")


@pytest.fixture(scope="module")
def kit(megaplug):
    """The conformance kit without a second import of Bridge. The tutorial's tests start its own server."""
    with mock.patch.object(Session, "_send", lambda _, folder: megaplug.call(IN_SERVER, "answer", folder=folder)):
        yield Conformance()


class Environment:
    """A new virtual environment, whose commands run outside the checkout."""

    def __init__(self, folder):
        self.folder, self.python = folder, folder / "venv/bin/python"
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables |= {"VIRTUAL_ENV": str(folder / "venv"), "UV_SYSTEM_CERTS": "1"}
        folders = [self.python.parent, os.environ["PATH"], Path(find_uv_bin()).parent]
        self.variables["PATH"] = os.pathsep.join(map(str, folders))
        self.uv("venv", "--python", sys.executable, folder / "venv")

    def run(self, *words, check=True, cwd=None):
        words = list(map(str, words))
        done = subprocess.run(words, cwd=cwd or self.folder, env=self.variables, capture_output=True, text=True)
        assert done.returncode == 0 or not check, f"{words}\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
        return done

    def uv(self, *words):
        return self.run(find_uv_bin(), *words)

    def megaplug(self, *words, check=True):
        return self.run(self.python.with_name("megaplug"), *words, check=check)


@pytest.fixture(scope="session")
def new_environment(tmp_path_factory):
    return lambda: Environment(tmp_path_factory.mktemp("environment"))

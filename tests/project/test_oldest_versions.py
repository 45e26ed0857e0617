"""The product works with the lowest version that it declares of every dependency."""

import os
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import kernweave
from tests import ROOT
from tests.helpers.skips import unsuitable
from tests.project.test_install import call

PACKAGE = Path(kernweave.__file__).parent


def lowest_versions(extra=None):
    """Pins for the dependencies of the checkout that is under test, or for those of one extra."""
    project = tomllib.loads((PACKAGE.parents[1] / "pyproject.toml").read_text())["project"]
    pins = []
    declared = project["optional-dependencies"][extra] if extra else project["dependencies"]
    for requirement in map(Requirement, declared):
        bounds = [each.version for each in requirement.specifier if each.operator == ">="]
        assert bounds, f"{requirement} has no lower bound"
        pins.append(f"{requirement.name}=={bounds[0]}")
    return pins


@pytest.mark.slow
@pytest.mark.skipif(
    sys.version_info >= (3, 13), reason=unsuitable("the oldest NumPy has no wheel for it")
)
def test_the_lowest_declared_versions_work(tmp_path):
    """What those versions depend on comes at its newest, as it does for a user."""
    home, work = tmp_path / "environment", tmp_path / "work"
    venv.create(home, symlinks=True)
    work.mkdir()
    python = home / "bin" / "python"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pip = sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"
    call(*pip, "--only-binary", ":all:", *lowest_versions(), env=environment)
    environment |= {
        "PYTHONPATH": os.pathsep.join([str(PACKAGE.parent), str(ROOT)]),
        "KERNWEAVE_CACHE_DIR": str(tmp_path / "cache"),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
    }
    tour = Path(__file__).with_name("oldest_versions_tour.py")
    call(python, tour, cwd=work, env=environment)
    call(*pip, "--only-binary", ":all:", *lowest_versions("serve"), env=environment)
    call(python, tour, "serve", cwd=work, env=environment)

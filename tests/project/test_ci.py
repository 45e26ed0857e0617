"""CI fails, and does not skip, when something that the tests need is missing."""

import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests import ROOT

SKIPPING = """
import pytest
from tests.helpers.skips import unsuitable
@pytest.mark.skipif(True, reason="no such program")
def test_marked(): pass
def test_download(): pytest.skip("out of reach")
def test_package(): pytest.importorskip("no_such_package")
@pytest.mark.parametrize("path", [])
def test_corpus(path): pass
def test_gpu(): pytest.skip(unsuitable("it has no GPU"))
@pytest.mark.xfail
def test_expected(): assert False
"""


@pytest.mark.parametrize("ci", ["true", ""])
def test_under_ci_only_an_unsuitable_machine_may_skip(tmp_path, ci):
    (tmp_path / "test_some.py").write_text(SKIPPING)
    (tmp_path / "test_all.py").write_text("import pytest; pytest.importorskip('no_such_package')")
    options = "-p tests.conftest -p xdist.plugin --continue-on-collection-errors"
    options += " --junit-xml=found.xml"
    own = {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    own["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    command = [sys.executable, "-m", "pytest", *options.split()]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | own, capture_output=True)
    cases = list(ElementTree.parse(tmp_path / "found.xml").iter("testcase"))
    skipped = [case.get("name") for case in cases if case.find("skipped") is not None]
    assert (done.returncode, len(cases)) == (int(bool(ci)), 7)
    assert skipped == ["test_gpu", "test_expected"] if ci else len(skipped) == 7


def run_ci(folder, **scripts):
    """With no other programs than these scripts, so that nothing is installed."""
    for name in ("dirname", "env"):
        (folder / name).symlink_to(shutil.which(name))
    for name, text in ({"id": "echo 0", "make": 'echo "make $1 with CI=$CI"'} | scripts).items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    script = ROOT / ".ci" / "run"
    return subprocess.run([script], env={"PATH": str(folder)}, capture_output=True, text=True)


@pytest.mark.parametrize("status", [0, 100])
def test_ci_stops_if_a_program_is_still_missing_after_its_installation(tmp_path, status):
    done = run_ci(tmp_path, **{"apt-get": f"exit {status}"})
    assert (done.returncode, done.stdout) == (1, "") and "need chromium" in done.stderr


def test_ci_tells_the_tests_that_they_run_under_it(tmp_path):
    programs = "chromium cc nm aarch64-linux-gnu-gcc qemu-aarch64 qemu-x86_64 git nvcc"
    assert (
        run_ci(tmp_path, **dict.fromkeys(programs.split(), "")).stdout == "make test with CI=true\n"
    )

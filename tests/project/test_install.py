"""The package as users get it: installed away from the checkout, with no compiler on PATH."""

import ast
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest

from kernweave import KernweaveError
from kernweave.frontends.onnx.importer import import_onnx
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.sources import locate
from kernweave.ir.interpreter import interpret
from kernweave.machine.target import resolve_target
from tests import ROOT
from tests.helpers.checks import assert_close

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
STAND_IN = """
    <ir_version: 8, opset_import: ["": 17]>
    encoder (int64[batch, length] input_ids) => (float[batch, length, 64] states) {
        embedded = Gather(table, input_ids)
        mixed = MatMul(embedded, weight)
        states = Softmax(mixed)
    }
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    try:
        locate(MINILM)
        return MINILM
    except KernweaveError:
        proto, rng = onnx.parser.parse_model(STAND_IN), np.random.default_rng(0)
        for name, shape in {"table": (1000, 64), "weight": (64, 64)}.items():
            weight = rng.standard_normal(shape, np.float32) / 4
            proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        path = tmp_path_factory.mktemp("model") / "model.onnx"
        onnx.save(proto, path)
        return str(path)


@pytest.fixture
def project(tmp_path):
    """A copy to build from, since a build leaves files behind."""
    copy = tmp_path / "project"
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", copy / "src", ignore=leftovers)
    for file in ROOT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, copy)
    return copy


def wheel(project):
    call(sys.executable, "-m", "build", "--no-isolation", project)  # by way of the sdist
    return next((project / "dist").glob("*.whl"))


def git_url(project):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    # Inherited from a hook, GIT_DIR would aim these commands at the real repository.
    clean = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    clean["GIT_CONFIG_GLOBAL"] = os.devnull
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy the project"]):
        call(*git, *step, cwd=project, env=clean)
    return f"git+{project.as_uri()}"


def install(requirement, home):
    """Dependencies are borrowed from this environment, so that nothing is downloaded."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "borrowed.pth").write_text(f"{Path(np.__file__).parents[1]}\n")
    pip = sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install"
    call(*pip, "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", requirement)


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_installed_command_runs_a_model(package, project, model, tmp_path):
    home = tmp_path / "environment"
    install(package(project), home)
    shutil.rmtree(project)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"PATH": str(home / "bin"), "KERNWEAVE_CACHE_DIR": str(tmp_path / "cache")}
    as_user = {"cwd": tmp_path, "env": environment}
    origin = call("python", "-c", "import kernweave; print(kernweave.__file__)", **as_user)
    assert Path(origin.strip()).is_relative_to(home)
    assert Path(origin.strip()).with_name("py.typed").exists()

    names = "import importlib.metadata as m, onnxruntime.backend, onnxruntime as o;"
    names += "print(m.distribution('onnxruntime').locate_file(''), o.get_build_info())"
    folder, engine, *_ = call("kernweave", "exec", "--", "python", "-c", names, **as_user).split()
    assert Path(folder).is_relative_to(home) and engine == "Kernweave,"

    graph = import_onnx(OnnxFile(locate(model))).graph
    feeds = {name: np.ones((2, 13), np.int64) for name in graph.inputs}
    feeds["input_ids"] = np.random.default_rng(0).integers(0, 1000, (2, 13))
    np.savez(tmp_path / "in.npz", **feeds)
    options = "--input", "in.npz", "--output", "out.npz", "--threads", "2", "--json"
    report = json.loads(call("kernweave", "run", model, *options, **as_user))

    assert (report["target"], report["threads"]) == (resolve_target("cpu").name, 2)
    with np.load(tmp_path / "out.npz") as outputs:
        assert_close({**outputs}, interpret(graph, feeds), 1e-4)


def test_every_library_that_the_package_imports_is_a_declared_dependency():
    """Borrowed dependencies would hide a missing declaration from the test above."""

    def canonical(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    metadata = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = set(map(canonical, metadata["dependencies"]))
    extras = metadata["optional-dependencies"]
    optional = set(map(canonical, extras["peers"] + extras["ray"] + extras["torch"]))
    declared |= set(map(canonical, extras["images"] + extras["serve"]))
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    providers = importlib.metadata.packages_distributions()
    libraries = imported - sys.stdlib_module_names - optional - {"kernweave"}
    undeclared = {x for x in libraries if declared.isdisjoint(map(canonical, providers.get(x, [])))}
    assert "numpy" in libraries
    assert not undeclared

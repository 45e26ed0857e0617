"""Exporting a model to C, linking it and running it, here or on an emulated processor."""

import shutil
import subprocess

import numpy as np
import onnx
import pytest

from kernweave.cli import main
from kernweave.machine.target import host_architecture
from tests import ROOT

EXAMPLE = ROOT / "examples/c/run_model.c"
STRICT = ["-O1", "-std=gnu11", "-Wall", "-Wextra", "-Werror"]


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def export(model, output, *options):
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, output.with_suffix(".onnx"))
        model = output.with_suffix(".onnx")
    with pytest.raises(SystemExit) as stop:
        main(["export", str(model), "--format", "c", "-o", str(output), *options])
    assert not stop.value.code


def link(folder, *arguments, compiler="cc"):
    command = [tool(compiler), *STRICT, "-I.", *arguments, "-lm", "-lpthread", "-o", "program"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr


class Example:
    """The example program, built for one model."""

    def __init__(self, model, folder, *options, target="cpu", linked=()):
        """`linked` has more sources and flags for the C compiler."""
        self.folder, self.launcher, compiler, flags = folder, [], "cc", []
        if target.startswith("aarch64") and host_architecture() != "aarch64":
            self.launcher = [tool("qemu-aarch64")]
            compiler, flags = "aarch64-linux-gnu-gcc", ["-static"]
        tool(compiler)
        export(model, folder / "net.o", "--target", target, *options)
        flags += ["-DMODEL=net", "-include", "net.h", *linked]
        link(folder, *flags, EXAMPLE, "net.o", compiler=compiler)

    def call(self, feeds, threads=2, weights="net.weights"):
        paths = [self.folder / f"given{number}.npy" for number in range(len(feeds))]
        for path, array in zip(paths, feeds.values(), strict=True):
            np.save(path, array)
        command = [*self.launcher, "./program", weights, str(threads), ".", *paths]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=120)

    def run(self, feeds, threads=2):
        """The outputs and the updated inputs, by name."""
        done = self.call(feeds, threads)
        assert done.returncode == 0, done.stderr
        written = (line.split(": ", 1) for line in done.stdout.splitlines()[1:])
        return {name: np.load(self.folder / path) for path, name in written}

    def refusal(self, feeds, **options):
        done = self.call(feeds, **options)
        assert done.returncode == 1, done
        return done.stderr

"""AKG's own test kernels against the NumPy reference."""

import numpy as np
import pytest

import kernweave
from benchmarks.akg.corpus import CORPUS
from benchmarks.akg.inputs import make_inputs
from benchmarks.akg.kernel import Kernel, description_files
from benchmarks.akg.report import short_name
from tests.helpers.descriptions import check_model

FILES = description_files(CORPUS)

pytestmark = pytest.mark.skipif(not FILES, reason="AKG's kernels are not in ../shared/corpus/akg")


def label(path):
    return short_name(path.stem).replace(" ", "-")


@pytest.mark.parametrize("path", FILES, ids=label)
def test_kernel_matches_the_reference(path):
    kernel, model = Kernel.read(path), kernweave.compile(path, threads=2)
    # A kernel of a few numbers needs several draws to take each of its branches.
    for seed in range(6 if all(x.size < 100 for x in kernel.tensors()) else 1):
        results = check_model(model, kernel, make_inputs(kernel, seed))
        assert all(np.isfinite(results[x.name]).all() for x in (*kernel.outputs, *kernel.assigned))


@pytest.mark.parametrize("path", [x for x in FILES if b"ElemAny" in x.read_bytes()], ids=label)
def test_overflow_checks_find_one_bad_number(path):
    kernel, model = Kernel.read(path), kernweave.compile(path, threads=2)
    (flag,) = kernel.assigned
    for place, bad in ((0, np.inf), (1000, np.nan), (-1, -np.inf)):
        feeds = make_inputs(kernel)
        feeds[kernel.inputs[0].name][place] = bad
        assert check_model(model, kernel, feeds)[flag.name] == 1

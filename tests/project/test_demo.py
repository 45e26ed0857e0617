"""The demo, with the model hub and without it."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests import ROOT

DEMO = ROOT / "examples" / "demo.py"


def run_demo(**environment):
    done = subprocess.run(
        [sys.executable, DEMO], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_pairs_are_found(output):
    lines = output.partition("Cosine similarity\n")[2].splitlines()
    similarity = np.array([line.split()[:4] for line in lines], float)
    assert np.diag(similarity).tolist() == [1, 1, 1, 1]
    assert (similarity - np.eye(4)).argmax(axis=1).tolist() == [1, 0, 3, 2]
    assert "Embedded 4 sentences in" in output


@pytest.mark.slow
def test_minilm_pairs_the_sentences_that_mean_the_same():
    output = run_demo()
    if "out of reach" in output:
        pytest.skip("the model hub is out of reach")
    assert "Compiled Xenova/all-MiniLM-L6-v2" in output
    assert_pairs_are_found(output)


@pytest.mark.slow
def test_without_the_hub_it_says_so_and_runs_a_generated_encoder(tmp_path):
    output = run_demo(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "The model hub is out of reach" in output
    assert "Compiled the generated encoder" in output
    assert_pairs_are_found(output)

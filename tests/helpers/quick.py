"""The `--quick` option, which runs only the tests that need no download and no peer.

It leaves out the tests that are marked `slow`. It also hides the peers, whether or not they are
installed, and skips each test or module at the point where it imports one. So a new test that
compares with a peer needs no mark.
"""

import os
import sys

import pytest

PEERS = ["diffusers", "onnxruntime", "openvino", "playwright", "ray", "torch", "transformers"]


def _skip_if_a_peer_is_missing(error):
    if isinstance(error, ModuleNotFoundError) and str(error.name).split(".")[0] in PEERS:
        pytest.skip(f"--quick leaves out what needs {error.name}", allow_module_level=True)


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            _skip_if_a_peer_is_missing(error.__cause__)
            raise


class _Quick:
    def pytest_pycollect_makemodule(self, module_path, parent):
        return _Module.from_parent(parent, path=module_path)

    def pytest_collection_modifyitems(self, config, items):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        except ModuleNotFoundError as error:
            _skip_if_a_peer_is_missing(error)
            raise

    pytest_runtest_setup = pytest_runtest_call


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only what needs no download or peer")


def pytest_configure(config):
    if config.getoption("quick"):
        sys.modules.update(dict.fromkeys(PEERS))  # None makes an import fail
        os.environ.pop("CI", None)  # Under CI, these skips would count as failures.
        config.pluginmanager.register(_Quick())

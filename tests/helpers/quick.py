"""The `--quick` option, which runs only the tests that need no download and no peer.

It hides the peers, whether or not they are installed, and skips each test or module at the point
where it imports one. So a new test that compares with a peer needs no mark. To stay quick, it also
leaves out the tests that are marked `slow`, and runs only a sample of each test's cases.
"""

import os
import sys
from collections import defaultdict

import pytest
from hypothesis import Phase, settings

PEERS = ["diffusers", "onnxruntime", "openvino", "playwright", "ray", "torch", "transformers"]
MOST_CASES = 2


def _skip_if_a_peer_is_missing(error):
    if isinstance(error, ModuleNotFoundError) and str(error.name).split(".")[0] in PEERS:
        pytest.skip(f"--quick leaves out what needs {error.name}", allow_module_level=True)


def _sample(items):
    """Keeps a few evenly spaced cases of each test, and only one target where it runs on several.

    With one target, the tests share more of their compiled code.
    """
    cases, first_target = defaultdict(list), {}
    for item in items:
        test = item.path, item.originalname
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        target = parameters.get("target"), parameters.get("width")
        if target == first_target.setdefault(test, target):
            cases[test].append(item)
    return [x for found in cases.values() for x in found[:: -(-len(found) // MOST_CASES)]]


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
        kept = _sample([item for item in items if not item.get_closest_marker("slow")])
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept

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
        # Hypothesis would otherwise spend minutes shrinking a case that only lacks a peer.
        settings.register_profile(
            "quick", settings.default, phases=[Phase.explicit, Phase.generate]
        )
        settings.load_profile("quick")
        config.pluginmanager.register(_Quick())

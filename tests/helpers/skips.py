"""Under CI, a test may be skipped only because the machine is unsuitable for it.

Any other skip fails there, whatever made it: a missing program, package, download or ../shared,
or an empty list of parameters. The variable CI switches this on, and .ci/run sets it.
"""

import os

import pytest

_UNSUITABLE = "unsuitable machine: "


def unsuitable(reason):
    """The reason for a skip that no installation can cure, such as a missing GPU or a processor."""
    return _UNSUITABLE + reason


def _checked(report):
    is_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    if is_ci and report.skipped and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        if _UNSUITABLE not in reason:
            report.outcome = "failed"
            report.longrepr = f"{path}:{line}: this skip is a failure under CI. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _checked((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _checked((yield))

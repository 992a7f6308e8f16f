"""Hooks of pytest that turn a skip into a failure in CI."""

import os
import re

import pytest


def fail_if_skipped(report):
    """CI has the network and every tool, so there a skip would hide a test that never runs. Only a GPU may be missing."""
    if os.environ.get("CI", "").lower() in ("true", "1") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not re.fullmatch(r"needs a (\w+ )?GPU", reason):
            report.outcome, report.longrepr = "failed", f"a test may not be skipped in CI: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))

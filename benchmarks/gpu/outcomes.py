"""A plugin of pytest's, which notes each outcome at once. Its own report comes only at the end."""

import os

import pytest

from benchmarks.gpu import journal
from benchmarks.gpu.parts import TESTS


def _add(**entry) -> None:
    journal.add(os.environ[journal.VARIABLE], TESTS, **entry)


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # a worker's reports all reach the first process
        config.pluginmanager.unregister(name=__name__)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(ids):
    _add(collected=len(ids))


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _add(test=report.nodeid, result=report.outcome, text=report.longreprtext)


def pytest_collectreport(report):
    if not report.passed:
        _add(test=report.nodeid, result=report.outcome, text=report.longreprtext)

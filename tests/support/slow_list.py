"""A pytest plug-in for tests/slow.txt, the test functions that `make test-quick` leaves out."""

import re
from collections import defaultdict
from statistics import mean

from tests.support.tools import ROOT

SLOW_LIST = ROOT / "tests/slow.txt"
QUICK_SHARE = 0.26  # of the time of all in-process tests: what fits in two minutes on two cores

_seconds = defaultdict(lambda: defaultdict(float))  # by function and case


def function_of(test_id):
    return re.split(r"[\[@]", test_id)[0]


def slow_functions(seconds):
    """All but the quickest. They are ranked by their mean case, so that a function with many cheap cases stays."""
    left = QUICK_SHARE * sum(sum(cases) for cases in seconds.values())
    for function in sorted(seconds, key=lambda function: mean(seconds[function])):
        left -= sum(seconds[function])
        if left < 0:
            yield function


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests in tests/slow.txt")
    parser.addoption("--write-slow-list", action="store_true", help="remake tests/slow.txt from this run")


def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        slow = set(SLOW_LIST.read_text().split())
        config.hook.pytest_deselected(items=[item for item in items if function_of(item.nodeid) in slow])
        items[:] = [item for item in items if function_of(item.nodeid) not in slow]


def pytest_runtest_logreport(report):
    _seconds[function_of(report.nodeid)][report.nodeid] += report.duration


def pytest_terminal_summary(config):
    if config.option.write_slow_list:
        slow = slow_functions({function: list(cases.values()) for function, cases in _seconds.items()})
        SLOW_LIST.write_text("".join(f"{function}\n" for function in sorted(slow)))

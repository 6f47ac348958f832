"""Marks each test by the servers that its fixtures start, and puts the slow files first."""

import gc
from collections import Counter

import pytest

_STACK = {"kafka", "postgres"}
_SERVERS = _STACK | {"clickhouse"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make many objects and no garbage. Frozen, they are not searched again during the tests either."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cost = Counter()
    for item in items:
        fixtures = set(item.fixturenames)
        cost[item.path] += _cost(item, fixtures)
        if fixtures & _STACK:
            item.add_marker(pytest.mark.stack)
        if fixtures & _SERVERS:
            item.add_marker(pytest.mark.servers)
    # Parallel runs take whole files in this order. A long one that came last would leave the other cores idle.
    items.sort(key=lambda item: -cost[item.path])


def _cost(item, fixtures):
    """A guess. A test that starts servers by itself, or asks for more time, is among the longest."""
    if item.get_closest_marker("timeout"):
        return 20
    if item.get_closest_marker("servers") or "connect" in fixtures:
        return 3
    return 1 if fixtures & _SERVERS else 0

"""Puts faults and probes into a rank's process, which ends with its test."""

from unittest import mock


def patch(owner, name, value):
    """Unlike an assignment, it fails if `name` is gone, so a test cannot go on passing with nothing injected."""
    mock.patch.object(owner, name, value).start()

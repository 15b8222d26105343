"""Keeps `ray.init` from taking over the launcher's signals, and from publishing its command line."""

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Goes around `ray.init`."""
    from ray._private import services, utils

    with (
        # Ray shows the driver's command line to the whole cluster, and an override may hold a secret.
        mock.patch.object(utils, "get_entrypoint_name", lambda: "rlmega ray"),
        # Its handlers end the driver with the exit code of a failure.
        mock.patch.object(utils, "set_sigterm_handler", lambda handler: None),
        # A terminal that hangs up signals our whole process group. Ray's daemons would die of that, and take the
        # ranks with them before those have saved. The kernel still ends them when the launcher dies.
        mock.patch.object(services, "ConsolePopen", functools.partial(services.ConsolePopen, start_new_session=True)),
    ):
        yield

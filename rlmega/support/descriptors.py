"""The limit on a process's open files and sockets, which is usually 1,024."""

import resource


def allow_descriptors(count: int) -> None:
    """As far as the hard limit lets it. Processes that start later inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, count)), hard))

"""A crash in a compiled library must not put the raw events in memory on the disk."""

import resource


def forbid_core_dumps() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

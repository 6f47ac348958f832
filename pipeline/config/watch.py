"""Notices that the config file has changed."""

from pathlib import Path

from pipeline.config.load import load_config
from pipeline.config.settings import Config


class ConfigWatch:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen = self._loaded = self._stamp()
        self._first = True  # the file may have changed since the caller loaded it

    def poll(self, *, force: bool = False) -> Config | None:
        """The config, once a changed file has stood still since the last poll. May raise BadUsage, once."""
        before, self._seen = self._seen, self._stamp()
        if not force and (self._seen != before or (self._seen == self._loaded and not self._first)):
            return None
        self._loaded, self._first = self._seen, False
        return load_config(self._path)

    def changed(self) -> Config | None:
        """The config, if the file has changed since this was made or last gave one."""
        return None if self._stamp() == self._loaded else self.poll(force=True)

    def _stamp(self) -> tuple[int, ...]:
        """Of the file that any link leads to, as Kubernetes swaps a link to update a mount."""
        try:
            found = self._path.stat()
        except OSError:
            return ()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

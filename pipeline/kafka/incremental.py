"""Follows Debezium's reports on incremental snapshots. Nothing on a table's own topic says when one is complete."""

import time
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pipeline.errors import Unusable
from pipeline.events.decode import Decoder
from pipeline.events.partition import Partition
from pipeline.kafka.cluster import Cluster
from pipeline.kafka.reader import Reader

_PATIENCE_SECONDS = 5
_KINDS = ("STARTED", "IN_PROGRESS", "PAUSED", "RESUMED", "TABLE_SCAN_COMPLETED", "ABORTED", "COMPLETED")


class Scan(NamedTuple):
    """How far a source table's first whole scan has come, as of a report's time in milliseconds."""

    state: Literal["running", "failed", "complete"]
    at: int


def with_report(scans: dict[str, Scan], report: Any) -> dict[str, Scan]:
    """By schema and table. Reports may come in any order, as from several partitions."""
    if type(report) is not dict or report.get("aggregate_type") != "Incremental Snapshot":
        return scans
    kind, at, details = report.get("type"), report.get("timestamp"), report.get("additional_data")
    if kind not in _KINDS or type(at) is not int or not 0 < at < 2**43:
        return scans
    details = details if type(details) is dict else {}
    if kind in ("ABORTED", "COMPLETED"):
        ended = (name for name, scan in scans.items() if scan.state == "running")
        news = dict.fromkeys(ended, Scan("failed", at))
    else:
        names = filter(None, str(details.get("data_collections", "")).split(","))
        news = dict.fromkeys(names, Scan("running", at))
    if kind == "TABLE_SCAN_COMPLETED":
        whole = details.get("status") in ("SUCCEEDED", "EMPTY")
        news[str(details.get("scanned_collection"))] = Scan("complete" if whole else "failed", at)
    return scans | {name: new for name, new in news.items() if _follows(new, scans.get(name))}


def _follows(new: Scan, old: Scan | None) -> bool:
    if old is None or old.state == "complete":
        return old is None
    return new.state == "complete" or (
        new.state != old.state and (new.at, new.state == "failed") > (old.at, False)
    )


class ScanReader:
    def __init__(self, cluster: Cluster, decoder: Decoder, partitions: list[Partition]) -> None:
        retained = cluster.retained(partitions)
        self._decoder = decoder
        self._reader = Reader(cluster.settings)
        self._reader.start({each: offsets.start for each, offsets in retained.items()})
        self._unread = {each: offsets.stop for each, offsets in retained.items() if offsets}
        self._scans: dict[str, Scan] = {}
        self.lost = False  # the topic was made anew, or has expired under it

    def scans(self) -> dict[str, Scan]:
        """Empty until it has read what the topic held at first, lest an old scan seem to be running."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            runs = self._reader.read(0.05 if self._unread else 0)
            for run in runs:
                self.lost |= bool(run.lost)
                if run.lost or run.at_end or run.next_offset >= self._unread.get(run.partition, 0):
                    self._unread.pop(run.partition, None)
                for message in run.messages:
                    with suppress(Unusable):
                        report = self._decoder.decode(message.value() or b"null")[0]
                        self._scans = with_report(self._scans, report)
            if not (runs or self._unread) or time.monotonic() > deadline:
                return {} if self._unread else self._scans

    def close(self) -> None:
        self._reader.close()

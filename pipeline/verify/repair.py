"""Writes Postgres's rows over those that differ, under a version that every real change beats."""

import pyarrow as pa

from pipeline.clickhouse.failures import Stale
from pipeline.rows.arrow import VERSION, row_schema, rows_of
from pipeline.verify.examination import Examination

_ATTEMPTS = 10


def repair(examination: Examination) -> None:
    """Each version was read before its row is: a change that this reading misses has a higher one."""
    left, attempts = examination.sheet.count("confirmed"), 0
    while True:
        try:
            return _write_all(examination)
        except Stale:  # someone was forgotten meanwhile, so what was read may not be written
            before, left = left, examination.sheet.count("confirmed")
            attempts = attempts + 1 if left == before else 0
            if attempts == _ATTEMPTS:
                raise
            examination.reopen_target()


def repaired_version(stored: list[int] | None, truncate: tuple[int, int], by_offset: bool) -> tuple[int, ...]:
    """The four words of the version, and the lsn. `stored` has the same form.

    It is the stored version plus one, and a key with none counts as 0. After a truncate it is at least just
    above the truncate's own place: below that the view would hide the row, or a replay would bury it.
    """
    if by_offset and not stored and not any(truncate):
        return 0, 0, 0, 0, 0  # with no lsn, a partition's first event has version 0, and must not lose
    *version, lsn = stored or (0, 0, 0, 0, 0)
    epoch, cut = truncate
    floor = [epoch, 0, cut, 1] if by_offset else [epoch, cut, 0, 1]
    return *max([*version[:3], version[3] + 1], floor), max((version[0], lsn), truncate)[1]


def _write_all(examination: Examination) -> None:
    sheet, digests = examination.sheet, examination.digests
    done, total = 0, sheet.count("confirmed")
    for page in examination.source_rows("confirmed"):
        _write(examination, _with_uncompared(examination, page.rows), deleted=False)
        sheet.mark_written(key for key, _ in page.unusable if key)  # nothing can be, and it is no extra row
        examination.progress("repairing", done := done + page.read, total)
    stored = examination.stored
    for keys in sheet.keys("confirmed", stored.range_rows, "stored IS NOT NULL"):
        # Only rows that are still there: a marker would bring back the key of one that was erased meanwhile.
        rows = stored.live(stored.span_of(digests.key_table(keys)))
        _write(examination, rows.select(examination.target.layout.key), deleted=True)


def _with_uncompared(examination: Examination, rows: pa.Table) -> pa.Table:
    """A column that Postgres cannot give keeps its stored value."""
    if examination.source.uncompared and len(rows):
        stored = examination.stored.live(examination.stored.span_of(rows))
        places = {key: place for place, key in enumerate(examination.digests.keys(stored))}
        order = pa.array(map(places.get, examination.digests.keys(rows)), pa.int64())
        for column in examination.source.uncompared:
            name = column.physical
            rows = rows.set_column(rows.column_names.index(name), name, stored[name].take(order))
    return rows


def _write(examination: Examination, rows: pa.Table, *, deleted: bool) -> None:
    target, keys = examination.target, examination.digests.keys(rows)
    stored = examination.sheet.versions("confirmed", keys)
    if not stored:
        return
    rows = rows.filter(pa.array([key in stored for key in keys]))
    by_offset = bool(target.layout.offset_ordered)
    versions = [
        repaired_version(stored[key], examination.truncate, by_offset) for key in keys if key in stored
    ]
    words = (pa.array(word, pa.uint64()) for word in zip(*versions, strict=True))
    columns = {name: rows[name] for name in rows.column_names} | dict(
        zip((*VERSION, "_lsn"), words, strict=True)
    )
    columns["_deleted"] = pa.array([int(deleted)] * len(rows), pa.uint8())
    target.insert(rows_of(row_schema(target.layout), len(rows), columns), target.unchanged())
    examination.sheet.mark_written(stored)

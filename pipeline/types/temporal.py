"""Reads dates, times and intervals. Dates beyond the server's range become its first or last one."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_DAY = 86_400 * 10**6
# Debezium's day count for the date 'infinity' overflows: one way in a snapshot, another in the stream.
_INFINITE_DATES = (-622191234, -2147472692)
_TOO_LATE = re.compile(r"infinity|\+?\d{5,}-\d\d-\d\d.*")
_TOO_EARLY = re.compile(r"-infinity|(-\d{4,}|0000)-\d\d-\d\d.*")
_BELOW_MICROSECONDS = re.compile(r"\.\d{6}0*[1-9]")
_INTERVAL = re.compile(r"P(-?\d+)Y(-?\d+)M(-?\d+)DT(-?\d+)H(-?\d+)M(-?\d+(?:\.\d+)?)S")
_MONTH = 2_629_800 * 10**6  # 30.4375 days, as Debezium counts a month
_INTERVAL_UNITS = (12 * _MONTH, _MONTH, _DAY, 3600 * 10**6, 60 * 10**6, 10**6)


@dataclass(frozen=True)
class Calendar:
    """The years that the ClickHouse server can store."""

    first_year: int = 1
    last_year: int = 9999

    @property
    def first(self) -> datetime:
        return datetime(self.first_year, 1, 1, tzinfo=UTC)

    @property
    def last(self) -> datetime:
        return datetime(self.last_year, 12, 31, 23, 59, 59, 999_999, tzinfo=UTC)

    def timestamp(self, value: Any, nanoseconds: int | None) -> datetime:
        if type(value) is not str:
            return self._clamped(_microseconds(value, nanoseconds))
        if _TOO_LATE.fullmatch(value):
            return self.last
        if _TOO_EARLY.fullmatch(value):
            return self.first
        moment = datetime.fromisoformat(_exact(value))
        return self._clamped((moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND)

    def date(self, value: Any) -> date:
        if value in _INFINITE_DATES:
            return self.last.date()
        moment = self.timestamp(value.removesuffix("Z") if type(value) is str else value, _DAY * 1000)
        if moment.time() != time.min and moment != self.last:
            raise ValueError("a date has no time of day")
        return moment.date()

    def _clamped(self, microseconds: int) -> datetime:
        try:
            return min(max(_EPOCH + timedelta(microseconds=microseconds), self.first), self.last)
        except OverflowError:
            return self.last if microseconds > 0 else self.first


def time_of_day(value: Any, nanoseconds: int | None) -> str:
    """As text in UTC, since Python has no time for Postgres's 24:00:00."""
    if type(value) is not str:
        microseconds = _microseconds(value, nanoseconds)
    elif re.fullmatch(r"24:00(:00(\.0+)?)?Z?", value):
        microseconds = _DAY
    else:
        clock = time.fromisoformat(_exact(value))
        microseconds = (datetime.combine(_EPOCH, clock, clock.tzinfo or UTC) - _EPOCH) // _MICROSECOND % _DAY
    if not 0 <= microseconds <= _DAY:
        raise OverflowError
    seconds, fraction = divmod(microseconds, 10**6)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:06}"


def interval(value: Any, nanoseconds: int | None) -> int:
    """In microseconds."""
    if type(value) is not str:
        return _microseconds(value, nanoseconds)
    parts = _INTERVAL.fullmatch(_exact(value)) if len(value) < 100 else None
    if parts is None:
        raise ValueError("not an interval")
    return sum(int(Decimal(part) * unit) for part, unit in zip(parts.groups(), _INTERVAL_UNITS, strict=True))


def _microseconds(value: Any, nanoseconds: int | None) -> int:
    if type(value) is not int or nanoseconds is None:
        raise TypeError
    microseconds, rest = divmod(value * nanoseconds, 1000)
    if rest and abs(value) < 2**63 - 2**35:  # beyond that it stands for infinity
        raise OverflowError
    return microseconds


def _exact(text: str) -> str:
    if _BELOW_MICROSECONDS.search(text):
        raise OverflowError
    return text

"""What is known of which column stands behind each name. It is part of a layout, and so a stored format."""

from msgspec import Struct
from msgspec.structs import replace

Place = tuple[int, int]  # an event's epoch and lsn


class Reuse(Struct, frozen=True):
    """A name has passed to another column than the one that was given its rule."""

    place: Place = (0, 0)  # events halt from here on
    stored: bool = True  # some of the other column's values may be in the copy


class Lineage(Struct, frozen=True):
    """A review is a load or a sync that has held the rules against Postgres. It settles all that came before it."""

    reviews: int = 0
    columns: dict[str, int] = {}  # what the last one saw, in Postgres's order, each with its number or 0
    place: Place = (0, 0)
    shapes: int = 0  # how many the layout had by then
    reused: dict[str, Reuse] = {}  # since then, by the column's name in the config

    def with_reused(self, found: dict[str, Reuse]) -> "Lineage":
        reused = dict(self.reused)
        for name, new in found.items():
            old = reused.get(name, new)
            reused[name] = Reuse(min(old.place, new.place), old.stored or new.stored)
        return replace(self, reused=reused)

    def merged(self, later: "Lineage") -> "Lineage":
        if self.reviews != later.reviews:
            return max(self, later, key=lambda each: each.reviews)
        return self.with_reused(later.reused)

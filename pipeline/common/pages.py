"""A page for people to read and file, as HTML or as plain text. Every string in it is text, never markup."""

import html
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pipeline.common.wording import escaped
from pipeline.errors import BadUsage

_TEXT_WIDTH = 120
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">"""


class Marked(NamedTuple):
    """A cell or a line that stands out, or that recedes."""

    text: str
    tone: str  # a class of pages.css


class Link(NamedTuple):
    """To the section with this heading."""

    text: str


Cell = str | Marked | Link


class Table(NamedTuple):
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]


class Facts(NamedTuple):
    pairs: Sequence[tuple[str, Cell]]


Block = str | Marked | Table | Facts


class Page(NamedTuple):
    title: str
    opening: Sequence[Block]
    sections: Sequence[tuple[str, Sequence[Block]]]


def write_html(page: Page, path: Path, *, private: bool = False) -> None:
    """A `private` file is for its owner alone."""
    text, mode = "\n".join(_html(page)) + "\n", 0o600 if private else 0o666
    try:
        with open(path, "w", encoding="utf-8", opener=partial(os.open, mode=mode)) as file:
            if private and path.is_file():  # it may have been there before
                os.fchmod(file.fileno(), 0o600)
            file.write(text)
    except OSError as error:
        raise BadUsage(f"Cannot write {path}: {error.strerror}. Name a file in a folder of yours.") from None


def as_text(page: Page) -> str:
    lines = [escaped(page.title), *_text_blocks(page.opening)]
    for heading, blocks in page.sections:
        lines += "", "", f"== {escaped(heading)} ==", *_text_blocks(blocks)
    return "\n".join(lines)


def _html(page: Page) -> Iterator[str]:
    # Of two sections with one heading, the later is the user's.
    anchors = {heading: f"s{number}" for number, (heading, _) in enumerate(page.sections)}
    yield _HEAD
    yield f"<title>{_safe(page.title)}</title>"
    yield f"<style>\n{Path(__file__).with_suffix('.css').read_text(encoding='utf-8')}</style>"
    yield f"<h1>{_safe(page.title)}</h1>"
    yield from (_html_block(block, anchors) for block in page.opening)
    for number, (heading, blocks) in enumerate(page.sections):
        yield f'<section id="s{number}"><h2>{_safe(heading)}</h2>'
        yield from (_html_block(block, anchors) for block in blocks)
        yield "</section>"
    yield "</html>"


def _html_block(block: Block, anchors: dict[str, str]) -> str:
    def element(tag: str, cell: Cell) -> str:
        if isinstance(cell, Link):
            return f'<{tag}><a href="#{anchors[cell.text]}">{_safe(cell.text)}</a></{tag}>'
        if isinstance(cell, Marked):
            return f'<{tag} class="{html.escape(cell.tone)}">{_safe(cell.text)}</{tag}>'
        return f"<{tag}>{_safe(cell)}</{tag}>"

    if isinstance(block, Facts):
        return f"<dl>{''.join(element('dt', name) + element('dd', fact) for name, fact in block.pairs)}</dl>"
    if isinstance(block, Table):
        head = "".join(element("th", heading) for heading in block.headings)
        rows = "\n".join(f"<tr>{''.join(element('td', cell) for cell in row)}</tr>" for row in block.rows)
        caption = element("h3", block.caption) if block.caption else ""
        return f"{caption}<div><table><thead><tr>{head}</tr></thead><tbody>\n{rows}\n</tbody></table></div>"
    return element("p", block)


def _safe(text: str) -> str:
    return html.escape("\n".join(map(escaped, text.replace("\r\n", "\n").split("\n"))))


def _text_blocks(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        yield ""
        if isinstance(block, Table):
            yield from _text_table(block)
        elif isinstance(block, Facts):
            yield from _aligned([(_plain(name), _plain(fact)) for name, fact in block.pairs])
        else:
            yield _plain(block)


def _text_table(table: Table) -> list[str]:
    """One that is too wide is shown row by row."""
    headings, *rows = ([_plain(cell) for cell in row] for row in (table.headings, *table.rows))
    lines = _aligned([headings, *rows])
    if max(map(len, lines)) > _TEXT_WIDTH:
        lines = [line for row in rows for line in ("", *_aligned(list(zip(headings, row, strict=True))))][1:]
    return [f"{escaped(table.caption)}:", *lines] if table.caption else lines


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _plain(cell: Cell) -> str:
    return escaped(cell if isinstance(cell, str) else cell.text)

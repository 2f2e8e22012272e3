"""Renders a result's paragraphs and tables as text, as HTML in a notebook, or as a whole page."""

import base64
import functools
import html
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Self

_WIDTH = 96
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1e21; background: #fff;
  max-width: 66rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; }
h1, h2, p, li { overflow-wrap: anywhere; }
p, li { max-width: 50rem; }
li { margin: .3rem 0; }
ul { padding-left: 1.3rem; }
h1 + p, .verdict { font-size: 1.15rem; padding: .8rem 1rem; background: #eef4fa;
  border-left: 4px solid #1f77b4; max-width: none; }
.verdict { font-weight: 600; }
.good { background: #eaf6ee; border-color: #1b7f3b; }
.doubtful { background: #fff7e6; border-color: #e69f00; }
.bad { background: #fdeeee; border-color: #c62828; }
.warning { padding-left: .8rem; border-left: 3px solid #e69f00; font-size: .95rem; }
.figures { display: grid; gap: 1rem; margin: 1.5rem 0;
  grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr)); }
figure { margin: 0; break-inside: avoid; }
figcaption { font-weight: 600; }
img { width: 100%; }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: .5rem 0 1.5rem;
  font-variant-numeric: tabular-nums;
  /* A shadow marks the edge of a table that scrolls. The white scrolls in to cover it. */
  background: linear-gradient(#fff, #fff) right / 1rem 100% no-repeat local,
    linear-gradient(to left, #888, #fff) right / 1rem 100% no-repeat; }
th, td { padding: .2rem .8rem; border-bottom: 1px solid #ddd; }
th { border-bottom-color: #555; vertical-align: bottom; }
@media (max-width: 40rem) {
  body { margin-top: 1rem; padding: 0 .75rem; }
  h1 { font-size: 1.15rem; }
  h1 + p, .verdict { font-size: 1.05rem; }
  table { font-size: .8rem; }
  th, td { padding: .25rem .3rem; }
}
"""
# This content security policy keeps the page from fetching anything or running any script.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
Tone = Literal["good", "doubtful", "bad", "plain"]


class Table(NamedTuple):
    """A table of text. `align` has one character a column: `<` for left, or `>` for right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str


class Heading(str):
    """The title of a section."""


class Item(str):
    """One entry of a list. Neighbouring items make one list."""


class Verdict(str):
    """A report's answer, which a page shows in the colour of its `tone`."""

    tone: Tone

    def __new__(cls, text: str, tone: Tone = "plain") -> Self:
        verdict = super().__new__(cls, text)
        verdict.tone = tone
        return verdict


FIGURES = ""
"""An empty block marks where a page has its plots. With none, they follow the first block."""


class Report:
    """The base of results that print as reports. All their text is escaped in HTML."""

    def _blocks(self) -> list[str | Table]:
        """The report's paragraphs and tables, in order. The first states the answer."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, map(_as_text, _with_lists(self._blocks()))))

    def _repr_html_(self) -> str:
        parts = filter(None, map(_as_html, _with_lists(self._blocks())))
        # The classes keep a notebook from typesetting a label with dollar signs as mathematics.
        return '<div class="tex2jax_ignore mathjax_ignore">\n' + "\n".join(parts) + "\n</div>"

    def to_html(self, title: str = "wcgibbs report") -> str:
        """The report and its plots as one page that needs no other file. Needs the `plot` extra.

        Args:
            title: The page's title.

        Returns:
            The page's source.

        Examples:
            >>> import wcgibbs as wg
            >>> report = wg.attribute_gap([1, 3, 3, 3], [1, 1, 1, 3], list("abbb"), list("aaab"))
            >>> "<title>March</title>" in report.to_html("March")
            True
        """
        return _page(title, [_as_html(x) for x in _with_lists(self._blocks())], figures_of(self))


def digits_for(level: float, spread: float) -> int:
    """How many significant digits, 4 or more, tell apart numbers within `spread` of `level`."""
    if not 0 < 10 * spread < abs(level):
        return 4
    return min(3 + math.ceil(math.log10(abs(level)) - math.log10(spread)), 17)


def _with_lists(blocks: list[str | Table]) -> Iterator[str | Table | list[str]]:
    """Gathers each run of items into a list."""
    for listed, run in itertools.groupby(blocks, lambda block: isinstance(block, Item)):
        members = list(run)
        yield from [list(map(str, members))] if listed else members


def _as_text(block: str | Table | list[str]) -> str:
    if isinstance(block, Table):
        return _as_text_table(block)
    if isinstance(block, Heading):
        return f"{block}\n{'-' * min(len(block), _WIDTH)}"
    fill = functools.partial(textwrap.fill, width=_WIDTH, break_on_hyphens=False)
    if isinstance(block, list):
        return "\n".join(fill(f"- {item}", subsequent_indent="  ") for item in block)
    return fill(block)


def _as_text_table(table: Table) -> str:
    lines = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(table.align, widths, strict=True)]
    return "\n".join(("  " + "  ".join(map(format, line, formats))).rstrip() for line in lines)


def _as_html(block: str | Table | list[str]) -> str:
    if isinstance(block, Table):
        return _as_html_table(block)
    if isinstance(block, list):
        return "<ul>\n" + "".join(f"<li>{html.escape(item)}</li>\n" for item in block) + "</ul>"
    if isinstance(block, Heading):
        return f"<h2>{html.escape(block)}</h2>"
    kind = ' class="warning"' if block.startswith("Warning:") else ""
    kind = f' class="verdict {block.tone}"' if isinstance(block, Verdict) else kind
    return block and f"<p{kind}>{html.escape(block)}</p>"


def _as_html_table(table: Table) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        sides = ["left" if side == "<" else "right" for side in table.align]
        pairs = zip(cells, sides, strict=True)
        inner = (f'<{tag} style="text-align:{s}">{html.escape(c)}</{tag}>' for c, s in pairs)
        return f"<tr>{''.join(inner)}</tr>"

    body = "\n".join(line(row, "td") for row in table.rows)
    return (
        f"<table>\n<thead>{line(table.header, 'th')}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"
    )


@functools.singledispatch
def figures_of(report: object) -> list[tuple[str, bytes]]:
    """A report's plots, each as a caption and SVG source.

    `wcgibbs.plot` registers an implementation for each type of result. It imports those types, so
    they cannot import it.
    """
    return []


def _page(title: str, parts: Sequence[str], figures: Sequence[tuple[str, bytes]]) -> str:
    """Builds a page from `parts`, which are HTML."""
    place = parts.index(FIGURES) if FIGURES in parts else 1
    drawn = "\n".join(
        f"<figure><figcaption>{html.escape(caption)}</figcaption>"
        f'<img alt="{html.escape(caption)}" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"></figure>'
        for caption, svg in figures
    )
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{html.escape(title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        f"<h1>{html.escape(title)}</h1>",
        *parts[:place],
        f'<div class="figures">\n{drawn}\n</div>',
        *parts[place:],
        "</body>\n</html>\n",
    ]
    # Other characters become HTML entities, so the page is right in any encoding it is saved in.
    return "\n".join(lines).encode("ascii", "xmlcharrefreplace").decode()

"""A table of strings, for a terminal or a notebook."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape


@dataclass(frozen=True)
class Table:
    """A table whose first column has left-aligned names, and the others right-aligned figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        """Return the table as plain text with aligned columns and a rule under the header."""
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]

        def line(cells: Sequence[str]) -> str:
            figures = map(str.rjust, cells[1:], widths[1:])
            return "  ".join([cells[0].ljust(widths[0]), *figures])

        return "\n".join(map(line, [self.header, ["-" * width for width in widths], *self.rows]))

    def html(self) -> str:
        """Return the table as an HTML `<table>`, with the cells escaped."""

        def line(cells: Sequence[str], tag: str) -> str:
            sides = ["left", *["right"] * (len(cells) - 1)]
            tagged = (
                f'<{tag} style="text-align: {side}">{escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f"<tr>{''.join(tagged)}</tr>"

        body = "".join(line(row, "td") for row in self.rows)
        return f"<table><thead>{line(self.header, 'th')}</thead><tbody>{body}</tbody></table>"

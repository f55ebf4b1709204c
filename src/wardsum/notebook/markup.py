"""Pieces of HTML in which all given text stays text. None has a script or loads anything."""

import base64
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from wardsum.charts import chart
from wardsum.learning.findings import Plot
from wardsum.text import visible

_NOTHING = Markup()


def page(*blocks: Markup) -> str:
    # Jupyter would typeset whatever stands between two dollar signs.
    frame = Markup('<div class="wardsum tex2jax_ignore mathjax_ignore">{}</div>')
    return str(frame.format(_NOTHING.join(blocks)))


def title(text: str) -> Markup:
    return Markup("<h3>{}</h3>").format(visible(text))


def paragraph(text: str) -> Markup:
    return Markup("<p>{}</p>").format(visible(text)) if text else _NOTHING


def section(heading: str, lines: Sequence[str]) -> Markup:
    """Nothing if there are no lines."""
    items = _NOTHING.join(Markup("<li>{}</li>").format(visible(line)) for line in lines)
    return _heading(heading) + Markup("<ul>{}</ul>").format(items) if lines else _NOTHING


def code(heading: str, text: str) -> Markup:
    box = Markup('<pre style="border:1px solid #8886;padding:.5em;white-space:pre-wrap">\n{}</pre>')
    return _heading(heading) + box.format(visible(text, lines=True)) if text else _NOTHING


def folded(summary: str, *blocks: Markup) -> Markup:
    details = Markup("<details><summary>{}</summary>{}</details>")
    return details.format(visible(summary), _NOTHING.join(blocks))


def table(heading: str, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> Markup:
    def row(tag: str, cells: Iterable[object]) -> Markup:
        cell = Markup('<{0} style="text-align:left;white-space:pre-wrap">{1}</{0}>')
        joined = _NOTHING.join(cell.format(tag, visible(str(text))) for text in cells)
        return Markup("<tr>{}</tr>").format(joined)

    body = _NOTHING.join(row("td", cells) for cells in rows)
    whole = Markup("<table><thead>{}</thead><tbody>{}</tbody></table>")
    return _heading(heading) + whole.format(row("th", columns), body)


def figure(heading: str, plot: Plot) -> Markup:
    """As an image, in which no SVG can act."""
    encoded = base64.b64encode(chart(plot).encode()).decode()
    return Markup(
        '<figure style="display:inline-block;margin:0 1em 1em 0"><figcaption><b>{0}</b>'
        '</figcaption><img alt="{0}" src="data:image/svg+xml;base64,{1}"></figure>'
    ).format(visible(heading), encoded)


def _heading(text: str) -> Markup:
    return Markup("<h4>{}</h4>").format(visible(text)) if text else _NOTHING

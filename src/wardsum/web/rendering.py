"""Templates in which other people's text can only ever be visible text."""

from datetime import UTC, datetime
from itertools import groupby

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from wardsum.data.schema import spelled
from wardsum.text import counted, exact, visible


def environment(package: str) -> Environment:
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("wardsum.web")]),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "counted": counted,
        "lines": lines,
        "number": spelled,
        "prose": _prose,
        "typed": escape,  # One's own text, put back in its field just as it was.
        "moment": _moment,
        "figure": lambda value, form=".3f": "none" if value is None else format(value, form),
    }
    return templates


def lines(text: str) -> Markup:
    """Keep the breaks and tabs, and mark each hidden character where it is spelled out."""
    if exact(text, lines=True) == text:
        return escape(text)
    runs = groupby(text, lambda character: exact(character, lines=True) != character)
    return Markup().join(
        Markup("<mark>{}</mark>").format(exact("".join(run))) if hidden else "".join(run)
        for hidden, run in runs
    )


def _prose(text: str) -> Markup:
    """Someone's words, on the lines on which they typed them."""
    return Markup('<bdi class="broken">{}</bdi>').format(visible(text, lines=True))


def _shown(value: object) -> object:
    return value if isinstance(value, Markup) else visible(str(value))


def _moment(moment: datetime, form: str = "%H:%M") -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d {form}} UTC"

"""Submitted code, line by line as Python reads it, with nothing hidden."""

import time
from collections.abc import Iterator, Mapping

from markupsafe import Markup
from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from wardsum.web.rendering import lines

_COLOURED = {
    "comment": {Comment},
    "keyword": {Keyword, Operator.Word},
    "string": {String},
    "number": {Number},
    "name": {Name.Function, Name.Class, Name.Decorator, Name.Builtin},
}
_SPAN = Markup('<span class="{}">{}</span>')
# The lexer takes quadratic time on some texts. What it has not reached by then stays uncoloured.
_LEXING_SECONDS = 0.5


def highlighted_files(files: Mapping[str, str]) -> dict[str, list[Markup]]:
    seconds = _LEXING_SECONDS / max(len(files), 1)
    return {path: highlighted(text, seconds) for path, text in files.items()}


def highlighted(source: str, seconds: float = _LEXING_SECONDS) -> list[Markup]:
    # A lone carriage return ends a line, and with it a comment, so the page breaks there too.
    text = source.replace("\r\n", "\n").replace("\r", "\r\n").removesuffix("\n")
    shown: list[list[Markup]] = [[]]
    for colour, token in _tokens(text, seconds):
        for place, part in enumerate(token.split("\n")):
            if place:
                shown.append([])
            shown[-1].append(_SPAN.format(colour, lines(part)) if colour else lines(part))
    return [Markup().join(line) for line in shown] if source else []


def _tokens(text: str, seconds: float) -> Iterator[tuple[str | None, str]]:
    """The lexer only says where colours change, so whatever it does, the pieces are the text."""
    deadline, start, colour = time.thread_time() + seconds, 0, None
    for place, kind, _ in PythonLexer().get_tokens_unprocessed(text):
        late = time.thread_time() > deadline
        fitting = (name for name, kinds in _COLOURED.items() if {*kind.split()} & kinds)
        following = None if late else next(fitting, None)
        if following != colour and place >= start:
            yield colour, text[start:place]
            start, colour = place, following
        if late:
            break
    yield colour, text[start:]

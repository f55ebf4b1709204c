"""Telling that a study's code only names one of Wardsum's own models, and `fit`."""

import ast

from wardsum.study.code.source import Code

_HOME = "wardsum.learning.models"
_OTHER_IMPORTS = {"from functools import partial", "from wardsum import fit"}
_LONGEST = 1000


def ready_model(code: Code) -> str | None:
    """Its name, if the text is as `capture` writes it for such a study. None of the text runs."""
    from wardsum.study.choices import MODELS

    if code.files or code.train != "fit" or len(code.source) > _LONGEST:
        return None
    try:
        statements = ast.parse(code.source).body
        match [own for own in statements if ast.unparse(own) not in _OTHER_IMPORTS]:
            case [ast.ImportFrom(module, [ast.alias(name, None)], 0), *rest] if module == _HOME:
                builds = _sets_options(rest, code.model, name) if rest else code.model == name
                return name if builds and name in MODELS.values() else None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    return None


def _sets_options(statements: list[ast.stmt], factory: str, model: str) -> bool:
    """Whether they are just `build_model = partial(model, option=constant, ...)`."""
    match statements:
        case [ast.Assign([ast.Name(target)], ast.Call(ast.Name("partial"), [ast.Name(of)], given))]:
            options = {option.arg: ast.literal_eval(option.value) for option in given}
            return target == factory == "build_model" and of == model and None not in options
    return False

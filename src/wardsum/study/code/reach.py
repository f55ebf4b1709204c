"""The names and modules that a definition's text refers to."""

import ast
import symtable
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Reach:
    """Global names read when the text runs, and later when its functions are called."""

    at_once: dict[str, None] = field(default_factory=dict)
    later: dict[str, None] = field(default_factory=dict)
    assigned: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, text: str) -> "Reach":
        reach = cls()
        reach._add(symtable.symtable(text, "study", "exec"), in_function=False)
        return reach

    def _add(self, table: symtable.SymbolTable, in_function: bool) -> None:
        for symbol in table.get_symbols():
            name = symbol.get_name()
            if symbol.is_declared_global() and symbol.is_assigned() and in_function:
                self.assigned.add(name)
                self.later[name] = None
            elif symbol.is_global() and symbol.is_referenced():
                (self.later if in_function else self.at_once)[name] = None
        for child in table.get_children():
            self._add(child, in_function or isinstance(child, symtable.Function))


def shadowed_in_class(node: ast.AST) -> Iterator[str]:
    """Globals read by a line such as `rate = rate` in a class's body."""
    for line in node.body if isinstance(node, ast.ClassDef) else []:
        if isinstance(line, ast.Assign | ast.AnnAssign):
            names = [part for part in ast.walk(line) if isinstance(part, ast.Name)]
            stored = {name.id for name in names if isinstance(name.ctx, ast.Store)}
            yield from (n.id for n in names if isinstance(n.ctx, ast.Load) and n.id in stored)


def annotation_names(node: ast.AST) -> Iterator[str]:
    """Those in a class's fields, which dataclasses and pydantic evaluate even when lazy."""
    for line in node.body if isinstance(node, ast.ClassDef) else []:
        if isinstance(line, ast.AnnAssign):
            yield from (part.id for part in ast.walk(line.annotation) if isinstance(part, ast.Name))


def dotted_names(node: ast.AST) -> Iterator[list[str]]:
    """Each longest chain, such as `helpers.layers.Block`, in parts."""
    parts, root = [], node
    while isinstance(root, ast.Attribute):
        parts.append(root.attr)
        root = root.value
    if isinstance(root, ast.Name):
        yield [root.id, *reversed(parts)]
    else:
        for child in ast.iter_child_nodes(root):
            yield from dotted_names(child)

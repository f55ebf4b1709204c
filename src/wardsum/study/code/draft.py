"""One file of a study's code while it is being written."""

import builtins
from dataclasses import dataclass, field

from wardsum.study.code.origins import Namespace


@dataclass(frozen=True)
class Statement:
    """It `needs` names as it runs. The functions that it defines use others when called."""

    text: str
    needs: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    # An empty container, to stand in for a registry while decorators fill it.
    stand_in: str = ""


@dataclass
class Draft:
    module: str
    namespace: Namespace
    bound: dict[str, object] = field(default_factory=dict)
    imports: set[str] = field(default_factory=set)
    statements: dict[str, Statement] = field(default_factory=dict)
    closing: list[str] = field(default_factory=list)

    @property
    def path(self) -> str:
        ending = "/__init__.py" if "__path__" in self.namespace else ".py"
        return self.module.replace(".", "/") + ending

    def name_for(self, value: object, wish: str) -> str:
        """The name that it has here, or else one that means nothing else here."""
        for names in (self.bound, self.namespace):
            for name in [wish, *names]:
                held = name in names and names[name] is value
                if held and self.bound.get(name, value) is value and not name.startswith("_"):
                    return name
        name = wish
        while (
            self.bound.get(name, self.namespace.get(name, vars(builtins).get(name, value)))
            is not value
        ):
            name += "_"
        return name

    @property
    def text(self) -> str:
        def place(line: str) -> tuple[bool, bool, str]:
            return "__future__" not in line, line.startswith("from"), line

        blocks = ["\n".join(sorted(self.imports, key=place)), *self._ordered()]
        if self.closing:
            blocks.append("\n".join(["# Set after their definitions.", *self.closing]))
        return "\n\n\n".join(filter(None, blocks)) + "\n" if any(blocks) else ""

    def _ordered(self) -> list[str]:
        """Each statement after those that it needs and, where it can be, those that it uses."""
        texts: list[str] = []
        written: set[str] = set()

        def waits_for(name: str, started: set[str], seen: set[str]) -> bool:
            if name in written or name in seen or name not in self.statements:
                return False
            seen.add(name)
            needs = self.statements[name].needs
            return name in started or any(waits_for(other, started, seen) for other in needs)

        def write(name: str, started: set[str]) -> None:
            if name in written or name in started or name not in self.statements:
                return
            statement, started = self.statements[name], started | {name}
            for other in statement.needs:
                write(other, started)
            for other in statement.uses:
                if not waits_for(other, started, set()):
                    write(other, started)
                elif (stand_in := self.statements[other].stand_in) and stand_in not in texts:
                    texts.append(stand_in)
            written.add(name)
            texts.append(statement.text)

        for name in self.statements:
            write(name, set())
        return texts

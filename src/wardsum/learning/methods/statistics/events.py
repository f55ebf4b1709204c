"""Which of an outcome's two classes is the event. It is never guessed."""

from wardsum.data.schema import listed
from wardsum.data.schema.condition import Comparison
from wardsum.errors import WardsumError
from wardsum.learning.outcomes.classes import Classes
from wardsum.learning.task import Task

_EVENTS = {frozenset(pair): pair[1] for pair in [("no", "yes"), ("false", "true"), ("0", "1")]}


def event_of(task: Task, method: str) -> tuple[Comparison, int]:
    """What is true of a row with the event, and the place of its class."""
    outcome, name = task.outcome, task.outcome.column.name
    if task.image:
        raise WardsumError(f"{method} reads columns, not images.", "List the study's features.")
    if not (isinstance(outcome, Classes) and len(task.classes) == 2):
        raise WardsumError(
            f"{method} needs an outcome of two classes, which {listed([name])} is not.",
            """Make the label a comparison, such as "num > 0" or "stage in (3, 4)".""",
        )
    if outcome.comparison:
        return outcome.comparison, 1
    words = [level.casefold() for level in task.classes]
    place = words.index(event) if (event := _EVENTS.get(frozenset(words))) else 0
    level = task.classes[place] if outcome.column.levels else float(task.classes[place])
    comparison = Comparison(column=name, operator="==", values=(level,))
    if not event:
        raise WardsumError(
            f"The label {listed([name])} leaves open which of {listed(task.classes)} is the event.",
            f'Name it, as in label="{comparison}".',
        )
    return comparison, place

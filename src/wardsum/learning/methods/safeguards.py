"""The steps that disclosure control puts before a study's own. No manifest can leave them out."""

from collections.abc import Iterator

from wardsum.learning.methods.method import Method, Setup
from wardsum.learning.methods.prepare.rare_classes import RareClasses
from wardsum.learning.methods.prepare.rare_outcomes import RareOutcomes
from wardsum.learning.methods.prepare.rare_values import RareValues


def safeguards(setup: Setup) -> Iterator[Method]:
    """For a study that trains a model. An analysis declares groups of its own."""
    if not ((setup.has_code or setup.built_in) and setup.trains and setup.rules.min_cell > 1):
        return
    if setup.task.classes:
        yield RareClasses().within(setup)
    else:
        yield RareOutcomes().within(setup)
    # Trees pool rare values node by node.
    if not (setup.task.image or setup.built_in):
        yield RareValues().within(setup)

"""Made-up rows on which to time work before it meets any of a site's own."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from wardsum.data.schema import Schema
from wardsum.data.schema.mock import mock_table
from wardsum.data.table import Table
from wardsum.learning.rows import Rows
from wardsum.learning.task import Task
from wardsum.learning.workspace import Workspace
from wardsum.study.features import Features
from wardsum.study.needs import blank_member
from wardsum.study.terms import Member


@dataclass(frozen=True)
class Blank:
    """Stands in for a site's dataset, at its largest. All that it is made from is public."""

    task: Task
    schema: Schema
    declared: Member
    has_ids: bool
    space: Workspace | None = None  # the real rows', so that the work is of the same kind

    @cached_property
    def member(self) -> Member:
        return blank_member(self.task, self.declared, len(self.schema.columns))

    @property
    def scale(self) -> float:
        return self.declared.rows / self.member.rows

    @cached_property
    def rows(self) -> Rows:
        rows = self._unfiltered(self._table())
        return rows.changed(x=Features(self.task).made_up(len(rows))) if self.task.encoder else rows

    def load(self) -> None:
        """The work of loading. Making a table up stands for reading one."""
        table = self._table()
        Rows.of(self.task, table, b"", None, self.space)
        self._unfiltered(table)

    def _unfiltered(self, table: Table) -> Rows:
        filtered = [column for column in self.task.where_columns if column in self.task.stored]
        sources = (*self.task.sources, *filtered)
        task = self.task.changed(where=None, where_columns=(), sources=sources)
        return Rows.of(task, table, b"", None, self.space).capped(self.declared.row_cap)

    def _table(self) -> Table:
        table = mock_table(self.schema, self.member.most_rows)
        if not self.has_ids:
            return table
        # A patient with several rows is more work than as many with one, and pairs are the most.
        return replace(table, patient_ids=(np.arange(len(table)) // 2).astype(str).astype(object))

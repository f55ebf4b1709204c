"""Showing a study's progress."""

from typing import Self

from wardsum.researcher.running.progress import Progress
from wardsum.text import visible


class Watcher:
    """Shows nothing. Subclass it to follow a run."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return

    def progress(self, progress: Progress, total: int) -> None:
        return

    def waiting(self, why: str) -> None:
        return


class Bar(Watcher):
    """On standard error: a bar in a terminal or a notebook, and otherwise a line a change."""

    def __init__(self, title: str) -> None:
        from rich import console, progress

        self._console = console.Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(24),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            refresh_per_second=4,
            disable=not (self._console.is_terminal or self._console.is_jupyter),
        )
        self._task = self._bar.add_task(visible(title), total=None, note="")
        self._figures = self._said = ""

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def progress(self, progress: Progress, total: int) -> None:
        done, latest = progress.place, progress.history[-1].figures if progress.history else {}
        if known := [(name, value) for name, value in latest.items() if value is not None]:
            name, value = known[0]
            self._figures = (
                f"{name} {'≈ ' if name in progress.history[-1].rough else ''}{value:.3f}"
            )
            self._say(f"{done}/{total} releases: {self._figures}")
        self._bar.update(self._task, completed=done, total=total, note=self._figures)

    def waiting(self, why: str) -> None:
        self._bar.update(self._task, note=f"{self._figures}  {visible(why)}".strip())
        self._say(visible(why))

    def _say(self, line: str) -> None:
        if self._bar.disable and line != self._said:
            self._console.print(line, soft_wrap=True)
        self._said = line

"""What an owner reads before publishing: all that researchers would see of a dataset."""

from wardsum.datasite.datasets.dataset import Dataset
from wardsum.study.messages import OwnMock
from wardsum.text import aligned, counted, visible

_LINES, _WIDTH = 5, 160


def public_part(dataset: Dataset) -> str:
    title = f"{dataset.name}, version {dataset.version}"
    if dataset.scripts_only:
        return f"{title}: files that are not a table, for scripts only"
    size = f"about {counted(dataset.patients, 'patient')} and {counted(dataset.rows, 'row')}"
    heading = f"{title}: {size}; ε protects each {dataset.unit}"
    return "\n  ".join([heading, *dataset.columns.describe().splitlines()])


def preview(dataset: Dataset, own_mock: OwnMock | None = None) -> str:
    blocks = [public_part(dataset), dataset.summary]
    if own_mock:
        blocks += [_start_of(name, content) for name, content in own_mock.files.items()]
        blocks.append("; ".join(filter(None, [*own_mock.tags, own_mock.location])))
    else:
        from wardsum.data.schema.mock import published_mock

        mock = published_mock(dataset.columns, 3).iloc[:, :10]
        rows = aligned(list(mock.columns), mock.itertuples(index=False))
        blocks.append(f"Mock rows, made from that schema alone:\n{rows}")
    return visible("\n\n".join(filter(None, blocks)), lines=True)


def question(own_mock: OwnMock | None = None) -> str:
    if own_mock:
        return "Is all of this fit to be public, with the whole of each mock file?"
    return "Are these bounds, levels and sizes fit to be public?"


def _start_of(name: str, content: bytes) -> str:
    lines = [] if b"\0" in content else content.decode(errors="replace").splitlines()
    heading = f"Your mock file {name}, {counted(len(content), 'byte')}"
    shown = [line if len(line) <= _WIDTH else f"{line[:_WIDTH]}…" for line in lines[:_LINES]]
    rest = [f"and {counted(len(lines) - _LINES, 'more line')}"] if len(lines) > _LINES else []
    return "\n  ".join([heading, *(f"| {line}" for line in shown), *rest])

"""A method run over several sites' tables, screening included, with no cryptography."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np

from wardsum.data.schema import Schema
from wardsum.data.table import Table
from wardsum.errors import WardsumError, refuse_all
from wardsum.learning.methods.chain import Chain
from wardsum.learning.methods.method import Method, Rules, Setup
from wardsum.learning.methods.releases import EXACT_UNIT, Total
from wardsum.learning.methods.screening import Screening
from wardsum.learning.rows import Rows
from wardsum.study.splits import Holdout

USUAL_RULES = Rules(min_cell=5, min_patients=10)
NO_RULES = Rules()


def rows_of(task, frame, **changes):
    """One site's rows. A column `mrn` names the patients; without it each row is one."""
    ids = frame.mrn.to_numpy(object) if "mrn" in frame else None
    frame = frame.reset_index(drop=True)
    digests = np.arange(len(frame), dtype=np.uint64) + np.uint64(len(frame) << 32)
    table = Table(frame, Schema(columns=task.stored), digests, patient_ids=ids)
    return replace(Rows.of(task, table, b"test"), **changes)


def bound(method, task, sites=3, rules=USUAL_RULES, noised=False):
    """The method within a study, if it has no objection."""
    names = tuple(f"site{number}" for number in range(sites))
    method = method.within(Setup(task, noised=noised, rules=rules, sites=names))
    refuse_all("The study cannot be run:", method.problems(), "Correct it.")
    return method


@dataclass
class Run:
    method: Method
    seen: dict  # all that the researcher gets: what is disclosed, and screening's flags
    state: dict  # what the sites know at the end
    totals: list  # each round's sum

    @property
    def result(self):
        return self.method.result(self.seen)


def run(method, task, frames, *, rules=USUAL_RULES, noise=0.0, alone=(), apart=None, seed=0):
    """`frames` holds a DataFrame, or `Rows`, for each site.

    `noise` is the multiple of the method's sensitivity that is added to each total. The sites
    numbered in `alone` have `small_cells = "site"`, and those in `apart` (by default all) agree
    to figures of their own.
    """
    random = np.random.default_rng(seed)
    method = bound(method, task, len(frames), NO_RULES if noise else rules, bool(noise))
    setup, sites = method.setup, {}
    for number, (site, frame) in enumerate(zip(setup.sites, frames, strict=True)):
        rows = frame if isinstance(frame, Rows) else rows_of(task, frame)
        least = max(rules.min_cell, 1) if number in alone else 0
        sites[site] = replace(rows, noised=bool(noise), site_min_cell=least)
    apart = setup.sites if apart is None else [setup.sites[number] for number in apart]
    patients = sum(len(np.unique(rows.patients)) for rows in sites.values())
    if noise:
        method = method.tuned(noise * method.release().sensitivity(2), patients).within(setup)
    screening = Screening.of(setup, [method], Holdout())
    chain = Chain(setup, (screening, method), (1,) * len(task.classes))
    state, totals = chain.start({}), []

    def total_of(step):
        release, view = step.release(), chain.view(step, state)
        sigma = noise * release.sensitivity(2) if noise else 0
        each = {}
        for site, rows in sites.items():
            sums = step.measure(rows, view, SimpleNamespace(site=site, memory={}))
            assert (sums.dtype, sums.shape) == (np.int64, (release.size,))
            each[site] = sums
        values = sum(each.values()) / EXACT_UNIT + random.normal(0, sigma, release.size)
        by_site = {
            site: each[site][release.common :] / EXACT_UNIT for site in apart if release.by_site
        }
        return Total(values, sigma, patients, by_site=by_site)

    for step in chain.methods[bool(noise) :]:
        for _ in range(step.rounds):
            totals.append(total_of(step))
            state |= chain.placed(step, step.absorb(totals[-1], chain.view(step, state)))
            if step.finished(chain.view(step, state)):
                break
        known = chain.view(step, state)
        state |= chain.disclosed(step, state)
        if step is screening and screening.shortages(known):
            raise WardsumError("The study stops with too-few-patients.", "Add patients.")
    return Run(method, chain.view(method, chain.public(state)), known, totals[not noise :])


def analyse(method, task, frames, **options):
    """Its findings, which must survive JSON and make whole tables."""
    result = run(method, task, frames, **options).result
    assert type(result).model_validate_json(result.to_bytes()) == result
    for _, headings, rows in result.tables():
        assert all(len(row) == len(headings) for row in rows)
    return result

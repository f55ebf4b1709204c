"""Requests without noise that nearly repeat an earlier one, so that the two could be subtracted.

Each needs its owner's override. Whether patients overlap depends on patients, so only the owner
ever reads it. Cohorts are public, so a study may openly wait for the site that they set apart.
"""

from collections.abc import Iterable

import numpy as np

from wardsum.data.distinct import count_distinct
from wardsum.data.scratch import chosen_rows, scratch_in
from wardsum.datasite.datasets.registry import Datasets
from wardsum.datasite.release.releases import Releases
from wardsum.datasite.release.room import workspace
from wardsum.datasite.store.footprints import Footprint
from wardsum.datasite.store.ledger import Charge
from wardsum.datasite.store.records import Records
from wardsum.datasite.store.set_apart import SetApart
from wardsum.errors import refuse_all
from wardsum.study.portions import portions_of
from wardsum.study.request import Request
from wardsum.text import counted

# Where this many times `min_cell` patients are expected, fewer than `min_cell` are seldom found.
_CHANCE_MARGIN = 2


class Overlaps:
    def __init__(self, records: Records, datasets: Datasets) -> None:
        self._records, self._datasets, self._cases = records, datasets, records.set_apart

    def of_pending(self, request: Request) -> list[str]:
        """What an owner would override by approving it now."""
        if request.delta is not None:
            return []
        footprint = self.footprint(request) if self.earlier(request) else None
        return self._described(request, footprint)

    def uncompared(self, request: Request) -> int:
        """How many earlier requests predate the recording of their patients."""
        recorded = self._records.footprints.digests()
        return sum(charge.study not in recorded for charge in self.earlier(request))

    def noticed(self, study: str) -> list[str]:
        """What other sites have said of this one, and its owner has yet to override."""
        return sorted(
            {
                f"By {case.witness}'s account, the earlier study {case.earlier} had the same sites "
                "but for this one. Comparing the two can reveal this site's own totals."
                for case in self._cases.of(study)
                if case.site == self._records.email and not case.agreed
            }
        )

    def awaited(self, request: Request) -> list[str]:
        """The sites of its cohort whose owners have yet to agree to being set apart."""
        waiting = {case.site for case in self._cases.of(request.id) if not case.agreed}
        return sorted(waiting & request.terms.members.keys())

    def on_arrival(self, request: Request) -> None:
        """The site that is the difference cannot see that it is, and should before it decides."""
        for case in self._set_apart(request):
            if case.site in request.terms.members:
                self._cases.add(case)

    def on_approval(self, request: Request, actor: str, override: str) -> None:
        """Call it in the approval's transaction. It raises if an override is needed and lacking."""
        if request.delta is not None:
            return
        footprint = self.footprint(request)
        self.override(request.id, self._described(request, footprint), actor, override)
        self._records.footprints.keep(request.id, footprint)
        cases = self._set_apart(request)
        sites = {self._records.email, *(case.site for case in cases)}
        for outdated in (case for case in self._cases.of(request.id) if case.site not in sites):
            self._cases.drop(outdated)
        for case in cases:
            self._cases.add(case)

    def override(self, study: str, overlaps: list[str], actor: str, reason: str) -> None:
        if not reason.strip():
            remedy = "Deny it, or approve it with an override that gives your reason."
            refuse_all("It needs an override:", overlaps, remedy)
        elif overlaps:
            self._cases.agree(study, self._records.email)
            self._records.audit.add(actor, "overridden", study, reason=reason, overlaps=[*overlaps])

    def earlier(self, request: Request) -> list[Charge]:
        """Those that released nothing were refunded when they closed. Open ones may yet release."""
        return self._records.ledger.balance(request.terms.dataset).without(request.id).noiseless

    def footprint(self, request: Request) -> Footprint:
        with scratch_in(self._records.scratch):
            return self._footprint(request)

    def _footprint(self, request: Request) -> Footprint:
        from wardsum.data.rows.pseudonyms import patient_pseudonyms, row_pseudonyms
        from wardsum.learning.rows import Rows, selection

        table, key = self._datasets.table(request.terms.dataset), self._records.key("patients")
        rows, patients = row_pseudonyms(table, key), patient_pseudonyms(table, key)
        if not request.is_study:
            return Footprint.of(rows, patients, np.ones(len(table), bool))
        task, method = request.manifest.task, request.study.main_stage.method
        _, chosen = selection(task, table)
        space = workspace(self._records, request.manifest, reserve=False)
        # Images have no gaps for a method to drop, and are costly to encode.
        used = chosen[chosen] if task.image else method.uses(Rows.of(task, table, key, None, space))
        return Footprint.of(chosen_rows(rows, chosen), chosen_rows(patients, chosen), used)

    def _described(self, request: Request, footprint: Footprint | None) -> list[str]:
        lines = self._near_patients(request, footprint) if footprint else []
        for case in self._set_apart(request):
            is_in = case.site in request.terms.members
            lines.append(
                f"The earlier study {case.earlier} had the same sites but for {case.site}. "
                "Comparing the two can reveal that site's own totals. "
                + ("Its owner must override too." if is_in else "It has no say, and will be told.")
            )
        return lines + self.noticed(request.id)

    def _near_patients(self, request: Request, footprint: Footprint) -> list[str]:
        stored, least = (
            self._records.footprints,
            self._records.policy(request.terms.dataset).min_cell,
        )
        digests = stored.digests()
        studies = [charge.study for charge in self.earlier(request) if charge.study in digests]
        with scratch_in(self._records.scratch):
            distances = {d: stored.distance(footprint, d) for d in {digests[s] for s in studies}}
        near = {s: distances[digests[s]] for s in studies if distances[digests[s]] < least}
        lines = self._near_portions(request, footprint, near, least)
        if 0 in near.values():  # The owner has approved these very patients before.
            return lines
        latest = {digests[study]: study for study in near}
        return lines + [
            f"It differs from the earlier request {study} by {counted(near[study], 'patient')} "
            "here. Comparing the two can reveal their records."
            for study in latest.values()
        ]

    def _near_portions(
        self, request: Request, footprint: Footprint, studies: Iterable[str], least: int
    ) -> list[str]:
        """`studies` read nearly the same patients, but may have cut them at another place."""
        if not request.is_study:
            return []
        filed, members = self._records.requests, request.terms.members
        earlier = {
            portion: study
            for study in studies
            if (entry := filed.find(study)) and entry.kind == "study"
            for portion in portions_of(filed.request(study).manifest)
        }
        # The other sites are taken to lose as many to the filter as this one does.
        passing = count_distinct(footprint.patients) / members[self._records.email].patients
        patients = passing * sum(member.patients for member in members.values())
        close = {
            study
            for own in portions_of(request.manifest) - earlier.keys()
            for portion, study in earlier.items()
            if 0 < patients * own.differing_from(portion) < _CHANCE_MARGIN * least
        }
        return [
            f"Its hold-out, folds or labels are so like those of the earlier study {study} that "
            "the two may train on all but a few of the same patients. Comparing the two can "
            "reveal those few's records."
            for study in sorted(close)
        ]

    def _set_apart(self, request: Request) -> list[SetApart]:
        """A script's files come from each site apart, so only studies count."""
        if request.delta is not None or not request.is_study:
            return []
        records, cohort, cases = self._records, set(request.terms.members), {}
        for charge in self.earlier(request):
            entry, differing = records.requests.find(charge.study), cohort ^ set(charge.cohort)
            if entry and entry.kind != "study":
                continue
            if not differing and Releases(records.database, records.audit, charge.study).any():
                return []  # This very cohort has run before, so every owner has had their say.
            if len(differing) == 1:
                (site,) = differing
                cases[site] = SetApart(
                    study=request.id, site=site, witness=records.email, earlier=charge.study
                )
        return list(cases.values())

"""A consortium on separate machines, which runs one study again and again and checks each run."""

import hashlib
import json
import signal
import sqlite3
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from wardsum.aggregator.home import Aggregator
from wardsum.connection import Connection
from wardsum.datasite.datasets.dataset import Reading
from wardsum.datasite.site import Site
from wardsum.datasite.store.audit import Head
from wardsum.datasite.store.records import AUDIT_HEAD
from wardsum.demo.consortium import Hospital
from wardsum.demo.scenario import Scenario
from wardsum.learning.tensors import pack
from wardsum.protocol.board import Unreachable
from wardsum.protocol.identity import Signed
from wardsum.protocol.wire import Receipt
from wardsum.researcher.running.store import Stored
from wardsum.study.messages import ReleaseId

from .machines import HUB, Machine, make_hub
from .proxy import PORT, Message, Proxy, Reply
from .saboteur import Fault, Saboteur

# With no message for so long, a party has hung. It is longer than any of the product's time-outs.
_STALL_SECONDS = 400
_EPSILON = 1
_STUDY = """import wardsum as ws
from wardsum.demo.scenario import Scenario

study = Scenario.of(None, None, 3).study().changed(rounds={rounds}, {more})
"""


class Rig:
    def __init__(self, folder: Path, rounds: int) -> None:
        make_hub()
        hospitals, scenario = Hospital.first(3), Scenario.of(None, None, 3)
        names = ["aggregator", "researcher", *(f"site{n}" for n in range(1, len(hospitals) + 1))]
        self.machines = [Machine(folder, name, n) for n, name in enumerate(names, 1)]
        self.aggregator, self.researcher, *self.sites = self.machines
        self._files = {False: folder / "plain.py", True: folder / "noised.py"}
        for noised, file in self._files.items():
            more = f"train=None, privacy=ws.DPSGD(epsilon={_EPSILON})" if noised else ""
            file.write_text(_STUDY.format(rounds=rounds, more=more))
        self._noised, self._progressed = dict[str, bool](), time.monotonic()  # by study
        # What the wire showed: the digests of each release, and each site's ends of its log.
        self.sent = defaultdict[tuple[str, str], set[str]](set)
        self.heads = defaultdict[str, set[Head]](set)
        self.resent, self.exits = 0, Counter[str]()

        hub = Aggregator.create(self.aggregator.home, f"https://{HUB}:{PORT}")
        self.aggregator.start("aggregator", "serve", "--bind", f"0.0.0.0:{PORT}")
        proxy = Proxy(self.aggregator.address, hub.cert, hub.key)
        self.saboteur, proxy.relay = Saboteur(proxy, self.machines), self._relay
        threading.Thread(target=proxy.serve_forever, daemon=True).start()

        self._client = Connection.create(
            self.researcher.home, name="Researcher", email="research@university.example"
        )
        sites = [
            Site.create(machine.home, name=hospital.name, email=hospital.email)
            for machine, hospital in zip(self.sites, hospitals, strict=True)
        ]
        parties = [self._client.party, *(site.party for site in sites)]
        for party in parties:
            invitation = hub.invite(party.card.email, party.card.role)
            self._until(lambda: party.join(invitation) is None)  # type: ignore[func-returns-value] # noqa: B023
            party.roster.pin(other.card for other in parties)
        for machine, site, table in zip(self.sites, sites, scenario.tables(), strict=True):
            site.datasets.add(scenario.data, table, Reading(), "owner")
            site.publish(scenario.data)
            site.set_policy(site.policy().changed(epsilon_budget=1000, delta_budget=0.1))
            # An open connection here would spare a killed site from recovering its database.
            site.records.database.close()
            machine.start("site", "serve", "--no-console")
        self._until(lambda: len(self._client.datasets().get(scenario.data, ())) == len(sites))

    def run_study(self, noised: bool, at_submit: Fault | None) -> set[str]:
        """Returns the digests of the model, as the researcher and each site hold it."""
        if at_submit:
            self.saboteur.waiting.appendleft(at_submit)
        self.saboteur.armed = bool(at_submit)
        study = self._submit(self._files[noised])
        self._noised[study] = noised
        self.researcher.start("researcher", "run", study)
        for site in self.sites:
            self._until(lambda: _approved(site, study))  # noqa: B023
        self._until(lambda: self.researcher.process is None)
        self._until(
            lambda: {s.state for s in self._client.status(study).sites.values()} == {"done"}
        )
        self.saboteur.rest()
        self._until(lambda: self._client.board.check())
        models = [self._client.result(study).model]
        for machine in self.sites:
            with closing((site := Site(machine.home)).records.database):
                models.append(site.model(study))
        return {hashlib.sha256(pack(dict(sorted(m.state.items())))).hexdigest() for m in models}

    def _submit(self, file: Path) -> str:
        """As a researcher would: submit again only if the folder does not list the study."""
        while not (new := {one.id for one in Stored.all(self.researcher.home)} - set(self._noised)):
            self.researcher.start("researcher", "submit", str(file))
            self._until(lambda: self.researcher.process is None)
        (study,) = new
        return study

    def wrong_ledgers(self) -> int:
        """A right one is not frozen, and charges each study once, with the ε that it asked for."""
        asked = sorted(
            (study, _EPSILON if noised else None) for study, noised in self._noised.items()
        )
        wrong = 0
        for machine in self.sites:
            with closing((site := Site(machine.home)).records.database):
                charges = site.records.ledger.all_charges()
                found = sorted((c.study, c.epsilon and round(c.epsilon, 1)) for c in charges)
                wrong += (
                    found != asked or site.records.ledger.frozen or any(c.breached for c in charges)
                )
        return wrong

    def audit_entries(self) -> tuple[int, int]:
        """How many the logs hold, and how many they lack of those seen or implied on the wire."""
        held = lost = 0
        for machine in self.sites:
            with closing((site := Site(machine.home)).records.database):
                held += (count := site.audit.verify())
                logged = {
                    _sum_name(entry.study or "", entry.details): entry.details["sha256"]
                    for entry in site.audit.entries(limit=count)
                    if entry.action == "released"
                }
                lost += sum(not site.audit.reaches(head) for head in self.heads[machine.name])
                lost += sum(
                    logged.get(name) not in digests
                    for (sender, name), digests in self.sent.items()
                    if sender == site.email
                )
        return held, lost

    def _relay(self, message: Message) -> Reply | None:
        for site in self.sites:
            if site.address == message.source:
                on_file = json.loads((site.home / AUDIT_HEAD).read_bytes())["head"]
                self.heads[site.name].add(Head(**on_file))
        if message.route == "PUT /contribution":
            end = 4 + int.from_bytes(message.body[:4])
            signed = Signed.model_validate_json(message.body[4:end])
            digests = self.sent[signed.signer, Receipt.model_validate_json(signed.body).name]
            self.resent += bool(digests)
            if not digests:
                self._progressed = time.monotonic()
            digests.add(hashlib.sha256(message.body[end:]).hexdigest())
        return self.saboteur.relay(message)

    def _until(self, condition: Callable[[], object]) -> None:
        """Meanwhile, do as a service manager would: restart whatever has died."""
        self._progressed = time.monotonic()
        while time.monotonic() < self._progressed + _STALL_SECONDS:
            for machine in self.machines:
                if machine.process and (status := machine.process.poll()) is not None:
                    self._restart(machine, status)
            with suppress(Unreachable, OSError, sqlite3.OperationalError):  # The faults hit us too.
                if condition():
                    return
            time.sleep(0.2)
        logs = (f"{m.name}:\n{m.log.read_text()[-3000:]}" for m in self.machines if m.command)
        raise SystemExit("\n".join(["A study has stalled.", *logs]))

    def _restart(self, machine: Machine, status: int) -> None:
        if status not in (0, -signal.SIGKILL):
            errors = [line for line in machine.log.read_text().splitlines() if "Error" in line]
            cause = (errors or [f"status {status}"])[-1].partition(": '")[0]
            self.exits[f"{' '.join(machine.command[:2])}: {cause}"] += 1
            if self.exits.total() > self.saboteur.struck.total() * 5 + 5:
                raise SystemExit(f"Parties stop more often than faults explain: {self.exits}")
        if machine is self.researcher and (status == 0 or "submit" in machine.command):
            with machine.powered:
                machine.process = None
        else:
            machine.start()


def _approved(machine: Machine, study: str) -> bool:
    with machine.powered, closing((site := Site(machine.home, "owner")).records.database):
        if (entry := site.inbox.find(study)) and entry.state == "pending":
            site.approve(study)
        return entry is not None


def _sum_name(study: str, details: dict[str, object]) -> str:
    fields = {name: details[name] for name in ReleaseId.model_fields}
    return ReleaseId.model_validate(fields).sum_name(study)

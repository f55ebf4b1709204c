"""How long each page takes at a serving site with 1,000 requests and 100,000 audit entries.

A tenth of the requests are approved, and the rest await a decision. Pages are timed in Chromium,
from the start of navigation to the load event, and the CPU time of server and browser is given
beside that. The owner's server is the agent's process, so its time includes the agent's chores.
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import psutil
from playwright.sync_api import Page, sync_playwright

from wardsum.demo.consortium import Consortium
from wardsum.demo.owner import Owner
from wardsum.demo.scenario import Scenario
from wardsum.researcher.running.checkpoint import Checkpoint
from wardsum.researcher.running.store import Stored
from wardsum.study.request import Request
from wardsum.study.settings import Masks


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=9)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory(prefix="wardsum-") as folder,
        Consortium(Path(folder), 3) as consortium,
        sync_playwright() as playwright,
    ):
        owner, site = Owner(consortium), consortium.sites[0]
        consortium.start_sites()
        ids = fill(consortium, arguments.requests, arguments.entries)
        owner.open_consoles()
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        agent = psutil.Process(consortium.processes[site.home].pid)
        console = {
            "inbox": "/",
            "all requests, last page": f"/requests?page={(len(ids) - 1) // 50}",
            "review": f"/requests/{ids[-1]}",
            "running": "/studies",
            "progress": f"/studies/{ids[0]}",
            "datasets": "/datasets",
            "dataset": "/datasets/breast-cancer",
            "budget": "/budget",
            "diagnose": "/diagnose",
            "audit": "/audit",
            "audit, oldest": "/audit?before=51",
            "audit of one request": f"/audit?study={ids[0]}",
        }
        dashboard = {"studies": "/", "study": f"/studies/{ids[0]}", "hospitals": "/hospitals"}
        figures = {}
        for name, address, paths, server in [
            ("owner", owner.console, console, agent),
            ("researcher", owner.dashboard, dashboard, psutil.Process()),
        ]:
            form = {"name": name, "password": owner.passwords[name] or ""}
            assert page.request.post(f"{address}/login", form=form).url == f"{address}/"
            figures[name] = {
                title: timed(page, address + path, server, arguments.repeats)
                for title, path in paths.items()
            }
        family = [agent, *agent.children(recursive=True)]
        idle = {"agent_rss": agent.memory_info().rss, "site_pss": sum(map(shared_out, family))}
        return {
            "requests": len(site.requests()),
            "audit_entries": site.audit.head().number,
            "load_average": round(psutil.getloadavg()[0], 1),
            "idle_megabytes": {name: round(size / 1e6) for name, size in idle.items()},
            **figures,
        }


def fill(consortium: Consortium, requests: int, entries: int) -> list[str]:
    """One plan is signed under many names and filed directly, which is quicker than `submit`."""
    scenario, researcher = Scenario.of(None, None, None), consortium.researcher
    site, party, ids = consortium.sites[0], researcher.party, []
    consortium.publish(scenario.data, scenario.tables())
    consortium.wait_for_offers(scenario.data)
    plan = researcher.plan(scenario.study().changed(encryption=Masks()))
    for number in range(requests):
        manifest = plan.manifest.model_copy(update={"name": f"study {number}"})
        request = Request.sign(party.identity, manifest).study
        Stored.create(party.home, request, plan.keys, Checkpoint.starting(request, plan.weights))
        ids.append(site.inbox.receive(request.signed, party.card).id)
        if number % 10 == 0:
            site.approve(request.id)
    while (missing := entries - site.audit.head().number) > 0:
        with site.records.database.transaction():
            for number in range(min(missing, 5000)):
                details = {"round": number, "kind": "train", "input": "0" * 64, "sha256": "0" * 64}
                site.audit.add("site", "released", ids[0], **details)
    consortium.wait_for(lambda: not site.records.requests.unposted())
    return ids


def shared_out(process: psutil.Process) -> int:
    return process.memory_full_info().pss


def timed(page: Page, url: str, server: psutil.Process, repeats: int) -> dict[str, int]:
    """The first load, which imports libraries and compiles templates, is given apart."""

    def load() -> float:
        reply = page.goto(url, timeout=120_000)
        assert reply and reply.ok and page.url == url
        return page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart")

    def server_seconds() -> float:
        return sum(server.cpu_times()[:2])

    def browser_seconds() -> float:
        processes = session.send("SystemInfo.getProcessInfo")["processInfo"]
        return sum(process["cpuTime"] for process in processes)

    session, first = page.context.browser.new_browser_cdp_session(), load()
    before = server_seconds(), browser_seconds()
    loads = [load() for _ in range(repeats)]
    return {
        "first_ms": round(first),
        "median_ms": round(statistics.median(loads)),
        "server_cpu_ms": round(1000 * (server_seconds() - before[0]) / repeats),
        "browser_cpu_ms": round(1000 * (browser_seconds() - before[1]) / repeats),
    }

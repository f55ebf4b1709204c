"""Owners and a researcher in real Chromium, against real processes."""

import io
import json
import re
import zipfile

import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

import wardsum as ws
from tests.console.browsing import accessible, download, follow, log_in, press
from tests.console.visitor import PASSWORD, add_login
from tests.ward import study
from wardsum.data.public import public_set
from wardsum.researcher.running.watching import Watcher
from wardsum.study.trained import TrainedModel

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="alert(1)">'


def submitted(world, **changes):
    asked = world.researcher.submit(study(**changes))
    world.wait_for(lambda: all(site.inbox.find(asked) for site in world.sites))
    return asked


def deeds(site, asked):
    return [(entry.actor, entry.action) for entry in site.audit.entries(study=asked)]


@pytest.fixture
def owner(tabs, world):
    return log_in(tabs(), world.serving.console, "owner", world.serving.password)


@pytest.fixture
def researcher(tabs, world):
    return log_in(tabs(), world.following.dashboard, "researcher", world.following.password)


def test_review_approve_watch_and_diagnose(world, owner, researcher, tmp_path):
    privacy = ws.DPSGD(epsilon=2)
    asked = submitted(world, name="marker", purpose="Find the ill.", privacy=privacy, rounds=20)
    link = f"{world.serving.console}/requests/{asked}"
    world.wait_for(lambda: link in [message["link"] for message in world.announced.queue])
    world.wait_for(lambda: any(link in mail.get_content() for mail in world.mailed.queue))
    expect(owner.get_by_role("link", name="marker")).to_be_visible()  # without a reload
    accessible(owner)
    follow(owner, "marker")
    for words in ("research@university.example", "Find the ill.", "age, marker, ward", "ε = 2"):
        expect(owner.get_by_role("region", name="In plain words")).to_contain_text(words)
    accessible(owner)

    researcher.reload()
    follow(researcher, "marker")
    press(researcher, "Start the run")
    world.approve(asked, world.others)
    expect(researcher.locator("#actions")).to_contain_text(f"{world.site.email} awaits")
    accessible(researcher)
    researcher.goto(f"{world.following.dashboard}/hospitals")
    expect(researcher.get_by_role("row", name=world.site.email)).to_contain_text("in review")
    accessible(researcher)
    follow(researcher, "marker")

    owner.get_by_label("Note for the audit trail").fill("Board decision 14")
    press(owner, "Approve")
    expect(owner.locator("#heading")).to_contain_text("finished")
    expect(owner.locator("#progress")).to_contain_text(re.compile(r"all \d+"))
    expect(owner.locator("#progress")).to_contain_text("held-out patients")
    accessible(owner)
    assert ("owner", "approved") in deeds(world.site, asked)
    assert world.site.inbox.entry(asked).note == "Board decision 14"

    expect(researcher.locator("#heading")).to_contain_text("finished")
    expect(researcher.locator("img.chart").first).not_to_have_js_property("naturalWidth", 0)
    expect(researcher.locator("#rounds")).to_contain_text("train")
    accessible(researcher)
    assert b"Find the ill." in download(researcher, "link", "Download the report")
    zipfile.ZipFile(io.BytesIO(download(researcher, "link", "the model"))).extractall(tmp_path)
    assert TrainedModel.load(tmp_path / f"model-{asked}").manifest.name == "marker"

    follow(owner, "Diagnose with this model")
    table = {"name": "new.csv", "mimeType": "text/csv"}
    table["buffer"] = b"mrn,age,marker,ward\nA-1,50,3,east\nA-2,600,3,east\nA-3,50,-3,east\n"
    owner.get_by_label("Drop or choose").set_input_files(table)
    press(owner, "Diagnose the table")
    expect(owner.locator("#answers td strong")).to_have_text(["yes", "no"])
    expect(owner.locator("main")).to_contain_text("For research only")
    expect(owner.get_by_role("row", name="A-2")).to_contain_text("No answer: age is 600")
    accessible(owner)
    saved = download(owner, "link", "Save these answers").decode().splitlines()
    assert [line.split(",")[5] for line in saved] == ["mrn", "A-1", "A-2", "A-3"]
    owner.get_by_label("marker").fill("-300")
    press(owner, "Diagnose this patient")
    expect(owner.get_by_label("marker is -300, far outside -5 to 5")).to_have_value("-300")
    expect(owner.locator("#answers")).to_have_count(0)
    accessible(owner)
    owner.get_by_label("marker").fill("-3")
    owner.get_by_label("ward").select_option(label="north")
    press(owner, "Diagnose this patient")
    expect(owner.locator("#answers td strong")).to_have_text(["no"])
    accessible(owner)
    assert not list((world.site.home / "uploads").iterdir())

    for place in ("Diagnose", "Privacy budget", "Datasets", "clinic", "owner", "Audit trail"):
        follow(owner, place)
        accessible(owner)
    press(owner, "Verify the trail")
    expect(owner.get_by_role("status")).to_contain_text("The trail is whole")
    head, *entries = map(json.loads, download(owner, "link", "Export").splitlines())
    assert head["public_key"] and any("Board decision 14" in line["entry"] for line in entries)
    assert "libtorch" not in " ".join(
        m.path for m in psutil.Process(world.serving.pid).memory_maps()
    )


def test_diagnose_x_rays(public_data, world, owner):
    (scans,) = public_set("pneumonia").load()
    world.publish("pneumonia", [scans.take(np.arange(n, len(scans), 30)) for n in range(3)])
    world.wait_for_offers("pneumonia")
    asked = submitted(world, name="chest", dataset="pneumonia", label="label", model=ws.models.CNN)
    world.approve(asked)
    result = world.researcher.run(asked)
    world.wait_for(lambda: asked in [entry.id for entry in world.site.models()])
    new, files = scans.take([700, 701, 702]), []
    for number, pixels in enumerate(new.images):
        Image.fromarray(pixels[0]).save(png := io.BytesIO(), "png")
        files.append({"name": f"{number}.png", "mimeType": "image/png", "buffer": png.getvalue()})
    follow(owner, "Diagnose")
    follow(owner, "chest")
    owner.get_by_label("Drop or choose").set_input_files(files)
    press(owner, "Diagnose the scans")
    expected = result.model.predict(new)
    expect(owner.locator("#answers td strong")).to_have_text(list(expected["class"]))
    shown = [float(bar.get_attribute("value")) for bar in owner.locator("#answers progress").all()]
    assert shown == pytest.approx(list(expected["probability"]), abs=1e-4)
    accessible(owner)


def test_deny_by_keyboard_then_compare_the_successor_and_revoke(world, tabs, researcher):
    def tab_to(locator):
        for _ in range(40):
            page.keyboard.press("Tab")
            if locator.evaluate("element => element === document.activeElement"):
                return
        pytest.fail("The keyboard cannot reach it.")

    def enter():
        with page.expect_navigation():
            page.keyboard.press("Enter")

    add_login(world.site.home, "Åse Officer")
    first, page = submitted(world, name="first", rounds=7), tabs()
    page.goto(f"{world.serving.console}/requests/{first}")
    accessible(page)
    expect(page.get_by_label("Name")).to_be_focused()
    page.keyboard.type("åse officer")
    tab_to(page.get_by_label("Password"))
    page.keyboard.type(PASSWORD)
    enter()
    tab_to(page.get_by_label("Reason for denying"))
    page.keyboard.type(f"Fewer rounds {MARKUP}")
    tab_to(page.get_by_role("button", name="Deny"))
    enter()
    assert ("Åse Officer", "denied") in deeds(world.site, first)
    researcher.goto(f"{world.following.dashboard}/studies/{first}")
    expect(researcher.locator("#approvals")).to_contain_text(f"Fewer rounds {MARKUP}")

    second = world.researcher.resubmit(first, study(name="second", rounds=3))
    follow(page, "Inbox")
    follow(page, "second")
    expect(page.get_by_role("region", name="Changes")).to_contain_text("rounds: was 7, now 3.")
    researcher.goto(f"{world.following.dashboard}/studies/{first}")
    expect(researcher.locator("#heading")).to_contain_text(f"It is replaced by {second}")
    press(page, "Run a trial")
    expect(page.locator("#trial")).to_contain_text("It ran to the end.")
    accessible(page)
    press(page, "Approve")
    follow(page, "Running")
    press(page, "Pause everything")
    assert world.site.records.paused
    accessible(page)
    press(page, "Resume")
    follow(page, "second")
    press(page, "Revoke the approval")
    expect(page.locator("#heading")).to_contain_text("revoked")
    assert ("Åse Officer", "revoked") in deeds(world.site, second)
    researcher.goto(world.following.dashboard)
    expect(researcher.get_by_role("row", name="second")).to_contain_text("stopped")
    accessible(researcher)
    press(page, "Log out")
    page.goto(f"{world.serving.console}/audit")
    expect(page.get_by_role("heading", name="Log in")).to_be_visible()


def test_hostile_text_is_visible_and_a_script_s_files_wait_for_release(world, owner, tmp_path):
    script = tmp_path / "count.py"
    script.write_text(
        f"# {MARKUP} \u202e \x1b[8m </div>\n"
        "from pathlib import Path\n"
        "Path('outputs').mkdir(exist_ok=True)\n"
        "Path('outputs/page.html').write_text('<script>alert(2)</script>\\u2066')\n"
    )
    purpose = f"{MARKUP}\u202eevil"
    asked = world.researcher.submit_script(
        script, "clinic", name="<b>count\x1b[2J", purpose=purpose, sites=[world.site.email]
    )
    follow(owner, "<b>count\\x1b[2J")
    expect(owner.locator("blockquote")).to_contain_text(f"{MARKUP}\\u202eevil")
    expect(owner.locator("#source .code > div").first).to_have_text(
        f"# {MARKUP} \\u202e \\x1b[8m </div>"
    )
    expect(owner.locator("#source mark")).to_have_count(2)
    expect(owner.locator("main")).to_contain_text("The code holds hidden characters")
    assert not re.search("[\u202e\x1b]", owner.content() + world.site.review(asked).text())
    assert owner.locator("main img, main b").count() == 0
    accessible(owner)
    press(owner, "Approve")
    expect(owner.locator("#files")).to_contain_text("<script>alert(2)</script>\\u2066")
    expect(owner.locator("#banner")).to_contain_text("Its files wait for you")
    link = f"{world.serving.console}/studies/{asked}"
    world.wait_for(
        lambda: ("files", link) in [(m["kind"], m["link"]) for m in world.announced.queue]
    )
    world.wait_for(lambda: any(f"files {asked}" in mail["Subject"] for mail in world.mailed.queue))
    accessible(owner)
    assert download(owner, "link", "page.html").startswith(b"<script>")
    assert not world.researcher.outputs(asked, tmp_path)
    press(owner, "Release the files")
    world.wait_for(lambda: world.researcher.outputs(asked, tmp_path))
    assert ("owner", "released") in deeds(world.site, asked)


def test_a_stopped_or_failed_run_is_not_called_running(world, researcher):
    asked, site = submitted(world, name="waiting"), world.site
    world.approve(asked, world.others)
    site.pause()
    try:
        site.approve(asked)
        world.wait_for(lambda: site.inbox.entry(asked).held)
    finally:
        site.records.pause(False, "test")  # The agent lifts a hold by itself.
    world.wait_for(lambda: not site.inbox.entry(asked).held)
    site.pause()
    try:
        follow(researcher, "waiting")
        press(researcher, "Start the run")
        expect(researcher.locator("#actions")).to_contain_text("paused")
        expect(researcher.locator("#heading .badge")).to_have_text("running")
        press(researcher, "Stop for now")
        expect(researcher.locator("#heading .badge")).to_have_text("interrupted")
        with pytest.raises(ZeroDivisionError):
            world.researcher.run(asked, watcher=Crashing())
    finally:
        site.pause(False)
    # The dashboard is another process, so it has this from the study's folder.
    expect(researcher.locator("#heading .badge")).to_have_text("failed")
    expect(researcher.get_by_role("alert")).to_contain_text("ZeroDivisionError")
    accessible(researcher)
    researcher.get_by_text("Cancel the study").click()
    press(researcher, "Cancel it")
    world.wait_for(lambda: all(s.inbox.entry(asked).state == "cancelled" for s in world.sites))
    follow(researcher, "Studies")
    world.wait_for(lambda: {s.state for s in state_of_sites(world, asked)} == {"cancelled"})
    researcher.reload()
    expect(researcher.get_by_role("row", name="waiting")).to_contain_text(
        re.compile(r"cancelled.*3 of 3", re.S)
    )


class Crashing(Watcher):
    def waiting(self, why):
        raise ZeroDivisionError


def state_of_sites(world, asked):
    return world.researcher.status(asked).sites.values()


def test_findings_show_as_tables_plots_and_each_site_s_figures(world, owner, researcher):
    survival = ws.Survival(time="age", by="ward")
    world.approve(asked := submitted(world, name="survival", analysis=survival))
    researcher.goto(f"{world.following.dashboard}/studies/{asked}")
    press(researcher, "Start the run")
    expect(researcher.locator("#results")).to_contain_text("north")
    result = world.researcher.result(asked)
    assert len(result.history) < result.request.planned_releases and result.plots()
    expect(researcher.locator("img.chart")).to_have_count(len(result.plots()))
    expect(researcher.locator("img.chart").first).not_to_have_js_property("naturalWidth", 0)
    owner.goto(f"{world.serving.console}/studies/{asked}")
    for page in (researcher, owner):
        expect(page.locator("#progress")).to_contain_text(f"all {len(result.history)}")
    accessible(researcher)

    asked = submitted(world, name="apart", site_figures=True)
    for site in world.sites:
        site.approve(asked, share_figures=True)
    own = world.researcher.run(asked, watcher=Watcher()).site_metrics[world.site.email]
    researcher.goto(f"{world.following.dashboard}/studies/{asked}")
    expect(researcher.locator("#sites h3")).to_have_text([s.email for s in world.sites])
    expect(researcher.locator("#sites")).to_contain_text(own.text("auc"))
    accessible(researcher)


def test_the_dashboard_tells_whether_a_hospital_is_online(world, researcher):
    follow(researcher, "Hospitals")
    gone = world.others[0]
    rows = [researcher.get_by_role("row", name=site.email) for site in (world.site, gone)]
    expect(rows[1]).to_contain_text("online")
    world.stop([world.processes[gone.home]])
    try:
        expect(rows[1]).to_contain_text("offline")
        expect(rows[0]).to_contain_text("online")
    finally:
        world.start("site", *(site.home for site in world.others))  # They share a process.
    expect(rows[1]).to_contain_text("online")


def test_pages_stay_up_and_true_without_the_aggregator(world, owner, researcher):
    asked = submitted(world, name="unheard")
    world.stop([world.processes[world.aggregator.home]])
    try:
        researcher.reload()
        follow(researcher, "unheard")
        expect(researcher.locator("#heading")).to_contain_text("aggregator cannot be reached")
        researcher.get_by_text("Cancel the study").click()
        press(researcher, "Cancel it")
        expect(researcher.locator("#heading .badge")).to_have_text("cancelled")
        follow(researcher, "Hospitals")
        expect(researcher.locator("#reach")).to_contain_text("aggregator cannot be reached")
        accessible(researcher)
        follow(owner, "unheard")
        expect(owner.get_by_role("button", name="Approve")).to_be_visible()
        expect(owner.locator("#banner")).to_contain_text("cannot get through")
        accessible(owner)
    finally:
        world.start("aggregator", world.aggregator.home)
        world.wait_until_ready(world.aggregator.home)
    follow(researcher, "Studies")
    expect(owner.locator("#banner")).not_to_contain_text("cannot get through")
    expect(owner.locator("#standing")).to_contain_text("Cancelled by research@")
    assert world.site.inbox.entry(asked).state == "cancelled"

"""What the compose files promise, as far as it can be read without an engine."""

import re
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
FILES = ["docker-compose.yml", "deploy/hospital/compose.yml", "deploy/aggregator/compose.yml"]
# Anything else, such as `privileged`, `cap_add`, `devices` or `pid`, needs thought first.
KNOWN = {
    *("image", "pull_policy", "build", "entrypoint", "command", "restart", "depends_on"),
    *("user", "read_only", "cap_drop", "security_opt", "init", "pids_limit", "tmpfs"),
    *("environment", "ports", "volumes", "networks", "network_mode", "healthcheck", "logging"),
}


def read(file):
    """As it is when no variable is set."""
    return yaml.safe_load(re.sub(r"\$\{\w+:-(.*?)\}", r"\1", (ROOT / file).read_text()))


@pytest.mark.parametrize(
    ("file", "name"), [(file, name) for file in FILES for name in read(file)["services"]]
)
def test_every_service_is_hardened(file, name):
    service = read(file)["services"][name]
    assert service.keys() <= KNOWN
    assert (service["image"], service["pull_policy"]) == ("wardsum:local", "never")
    assert (service["user"], service["read_only"]) == ("10001:10001", True)
    assert service["cap_drop"] == ["ALL"]
    assert service["security_opt"] == ["no-new-privileges:true"]
    assert service.get("network_mode") == ("none" if name == "setup" else None)
    assert name == "setup" or service["healthcheck"]["test"]
    assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
    for mount in service.get("volumes", ()):
        assert mount.partition(":")[0] in read(file)["volumes"] or mount == "./files:/files:ro"
    given = {variable for variable, value in service.get("environment", {}).items() if value}
    assert given <= {"HOME", "WARDSUM_CONSOLE_BIND"}


@pytest.mark.parametrize("party", ["hospital-1", "hospital-2", "hospital-3", "researcher"])
def test_each_party_of_the_demo_has_a_volume_and_a_closed_network_of_its_own(party):
    demo = read("docker-compose.yml")
    services = demo["services"]

    def sharing(key):
        return {
            name
            for name, service in services.items()
            if party in (entry.partition(":")[0] for entry in service.get(key, ()))
        }

    assert services[party]["networks"] == [party]
    assert services[party]["volumes"] == [f"{party}:/data"]
    assert demo["networks"][party]["internal"] is True
    assert sharing("networks") == {party, "aggregator", "consoles"}
    assert sharing("volumes") == {party, "setup"}
    assert (
        services["consoles"]["command"][1] in services["consoles"]["networks"]["outside"]["aliases"]
    )


def test_the_image_is_not_root_and_gets_the_cpu_build_of_torch():
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert re.findall(r"^USER (.*)", dockerfile, re.MULTILINE) == ["10001:10001"]
    assert "ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu" in dockerfile
    assert dockerfile.index('--index-url "${TORCH_INDEX}"') < dockerfile.index("--requirement")


def test_the_image_installs_only_locked_versions():
    lines = (ROOT / "deploy/versions.txt").read_text().splitlines()[1:]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+)?", line) for line in lines)
    pins = {line.split("==")[0]: line.split("==")[1].split()[0] for line in lines}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [line for name in extras.keys() - {"dev", "bench"} for line in extras[name]]
    for needed in map(Requirement, project["dependencies"] + wanted):
        pin = pins.get(canonicalize_name(needed.name))
        assert pin and needed.specifier.contains(pin, True), f"Run `make lock` for {needed}"
    for install in re.findall(r"pip install .*", (ROOT / "Dockerfile").read_text()):
        assert "--constraint /source/versions.txt" in install or "--no-build-isolation" in install
    assert f"torch=={pins['torch']}" in (ROOT / "Makefile").read_text()

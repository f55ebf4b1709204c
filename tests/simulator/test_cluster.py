import secrets
import socket
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext

import pytest

import wardsum as ws
from tests.ward import patients, study
from wardsum.errors import WardsumError
from wardsum.learning.tensors import pack
from wardsum.simulator.cluster import cluster, ray

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def host():
    """Two nodes on loopback."""
    from ray.cluster_utils import Cluster

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        # That server asks cloud metadata addresses even with dashboard and statistics off.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        nodes = Cluster()
        try:
            for _ in range(2):
                nodes.add_node(
                    node_ip_address="127.0.0.1",
                    resources={"TPU": 0},  # Finding one would also ask a metadata address.
                    include_log_monitor=False,
                    no_monitor=True,
                )
            with cluster(nodes.address) as host:
                yield host
        finally:
            nodes.shutdown()


@pytest.fixture
def hosted(host, monkeypatch):
    """Each study's sites. The tests share one connection, and so its warm sandboxes."""
    studies = []

    def recording(request, holdings):
        studies.append(host(request, holdings))
        return studies[-1]

    monkeypatch.setattr("wardsum.simulator.cluster.cluster", lambda _: nullcontext(recording))
    return studies


@pytest.fixture
def simulate(site_sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr("wardsum.simulator.simulate.own_sandbox", lambda: nullcontext(site_sandbox))
    patients(200, 0).to_csv(clinic := tmp_path / "clinic.csv", index=False)
    return lambda *study, **options: ws.simulate(*study, data=clinic, quiet=True, **options)


@pytest.mark.parametrize("address", ["local", "auto", "127.0.0.1:port", "ray://127.0.0.1:1", ":1"])
def test_only_a_host_and_port_is_an_address(address):
    with pytest.raises(WardsumError, match="HOST:PORT"), cluster(address):
        pass


def test_an_address_that_does_not_answer_is_named(simulate):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(WardsumError, match=f"Cannot join a Ray cluster at '{address}'"):
            simulate(label="ill", ray=address)


def test_without_ray_the_extra_is_named(simulate, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "wardsum.simulator.cluster")
    with pytest.raises(WardsumError, match=r"\.\[ray\]"):
        simulate(label="ill", ray="127.0.0.1:1")


def test_two_nodes_share_the_sites_and_give_the_local_model(simulate, hosted):
    options = {"label": "ill", "model": "mlp", "sites": 5, "rounds": 2, "folds": 2}
    local, spread = simulate(**options), simulate(**options, ray="shared")
    assert pack(spread.result.model.weights) == pack(local.result.model.weights)
    assert spread.result.metrics == local.result.metrics

    def node_if_hosting(worker, email):
        return email in worker.sites and ray.get_runtime_context().get_node_id()

    workers = hosted[-1].workers
    nodes = ray.get([w.__ray_call__.remote(node_if_hosting, email) for email, w in workers.items()])
    assert set(nodes) == {node["NodeID"] for node in ray.nodes()}
    assert sorted(Counter(nodes).values()) == [2, 3]
    assert len(set(workers.values())) == 2


def fail(model, data, round):
    raise ValueError("a slip in the code")


def test_an_error_at_a_site_reaches_the_user_as_itself(simulate, hosted, monkeypatch):
    # As for a slip that mock rows do not show.
    monkeypatch.setattr("wardsum.researcher.planning.rehearsing.code_problems", lambda *_: [])
    with pytest.raises(WardsumError) as caught:
        simulate(study(train=fail), ray="shared")
    assert type(caught.value) is WardsumError
    assert caught.value.cause.startswith("The run failed at data@hospital-01.example")
    assert "a slip in the code" in caught.value.cause


def test_a_lost_worker_is_reported(simulate, hosted, host):
    """Last, because the shared connection does not recover."""
    ray.kill(host.keywords["cores"][0])
    with pytest.raises(WardsumError, match="A node of the Ray cluster failed"):
        simulate(label="ill", ray="shared")

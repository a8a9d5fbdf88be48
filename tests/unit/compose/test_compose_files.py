import io
import subprocess
import sys
import tarfile

import pytest
import yaml

from nes_compose import distribution
from nes_compose.image import Image
from nes_compose.records import ClusterRecord, delete_cluster_record, get_cluster_name
from nes_compose.services import create_services, render_compose_file
from nes_core.errors import Code, NesError
from nes_core.topology import Topology, WorkerSpec, load_topology


def make_topology(*workers):
    return Topology({each.host: each for each in workers}, (), ())


def test_generate_runs_without_docker_engine_and_omits_token(monkeypatch, tmp_path):
    monkeypatch.setenv("NES_TOKEN", "open-sesame")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    text = subprocess.check_output([sys.executable, "-m", "nestream", "cluster", "generate", "eight-node"])
    services = yaml.safe_load(text)["services"]
    assert b"open-sesame" not in text
    assert [f"{name}:8080" for name in services] == list(load_topology("eight-node").workers)
    assert services["sink-node"]["ports"] == ["127.0.0.1::8080", "127.0.0.1::9090"]


def test_service_has_aliases_ports_and_escaped_settings():
    worker = WorkerSpec("Edge:1", "data.edge:2", config={"key": "${HOME} $x\n- 'no': #"})
    service = yaml.safe_load(render_compose_file(make_topology(worker), "$image"))["services"]["edge"]
    assert service["command"] == [
        "nes-worker",
        "--grpc=:1",
        "--data_address=:2",
        "--key=$${HOME} $$x\n- 'no': #",
    ]
    assert service["image"] == "$$image"
    assert service["networks"]["default"]["aliases"] == ["edge", "data.edge"]
    assert service["healthcheck"]["test"][-1] == "1"
    assert "ports" not in service


@pytest.mark.parametrize(
    ("addresses", "reason"),
    [
        ([("localhost:1", "localhost:2"), ("b:1", "b:2")], "cannot name a container"),
        ([("192.0.2.1:1", "a:2")], "cannot name a container"),
        ([("a:1", "a:2"), ("b:3", "A:4")], 'shares the name "a"'),
        ([("a:1", "b:1")], "different ports"),
    ],
)
def test_address_without_unique_container_is_rejected(addresses, reason):
    with pytest.raises(NesError, match=reason) as raised:
        create_services(make_topology(*(WorkerSpec(*pair) for pair in addresses)))
    assert raised.value.code is Code.InvalidTopology


def test_cluster_record_is_keyed_by_resolved_topology_path(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    record = ClusterRecord({"sink-node:8080": "127.0.0.1:1"})
    record.save_for_project(get_cluster_name("two-node"))
    assert ClusterRecord.load_for_topology("two-node.yaml") == record
    assert ClusterRecord.load_for_topology(tmp_path / "two-node.yaml") == ClusterRecord()
    delete_cluster_record(get_cluster_name("two-node.yaml"))
    assert ClusterRecord.load_for_topology("two-node") == ClusterRecord()


def test_image_tag_changes_with_base_and_content(monkeypatch):
    files = distribution.read_package_files()
    monkeypatch.setattr(distribution, "read_package_files", lambda: files)
    first = Image("base").tag
    assert Image("base").tag == first != Image("other").tag
    files["nes_core/errors.py"] += b"\n"
    assert Image("base").tag != first


def test_build_context_has_package_data_and_no_dev_dependencies(tmp_path):
    (tmp_path / "a.whl").touch()
    context = io.BytesIO()
    Image("base", tmp_path).write_context(context)
    with tarfile.open(fileobj=io.BytesIO(context.getvalue())) as archive:
        pins = archive.extractfile("dependencies/requirements.txt").read().decode()
        assert {
            "Dockerfile",
            "dependencies/a.whl",
            "kernels/nes_worker/kernels/jit.py",
            "rest/opt/nestream/packages/nes_core/configs/topologies/two-node.yaml",
            "rest/usr/local/bin/systest",
        } <= set(archive.getnames())
    assert "llvmlite==" in pins
    assert "--no-index" in pins
    assert "pytest" not in pins

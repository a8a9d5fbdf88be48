import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from nes_core.errors import NesError
from nes_proto.credentials import Credentials, TlsConfig, ensure_token, find_token, get_token_path
from nes_worker.server.leases import LeaseManager
from nes_worker.server.paths import PathPolicy
from nes_worker.server.scratch import ScratchSpace


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    directory = tmp_path / "work"
    for name in ("work/data", "work/.hidden", "work-too", "home", "tmp"):
        (tmp_path / name).mkdir(parents=True)
    links = {"out": "../work-too", "dangling": "../new", "in": "data", "unhidden": ".hidden", "loop": "loop"}
    for name, target in links.items():
        (directory / name).symlink_to(target)
    monkeypatch.chdir(directory)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    for variable in ("NES_TOKEN", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(variable, raising=False)
    return directory


@pytest.mark.parametrize("path", ["data/a", "in/a", "../work/data/a", "{cwd}/data/./a"])
def test_path_inside_working_directory_resolves(working_directory, path):
    real_path = PathPolicy([], []).resolve_path(path.format(cwd=working_directory), None)
    assert real_path == working_directory / "data/a"


@pytest.mark.parametrize(
    "path",
    ["../a", "{cwd}-too/a", "out/a", "dangling", "out/../a", "missing/../out/a", "loop/../out/a", "a\0"],
)
@pytest.mark.parametrize("allowed_directories", [[], [Path()]], ids=["default", "explicit"])
def test_path_outside_allowed_directory_is_denied(working_directory, allowed_directories, path):
    with pytest.raises(NesError):
        PathPolicy(allowed_directories, []).resolve_path(path.format(cwd=working_directory), None)


@pytest.mark.parametrize("path", [".env", ".hidden/a", "unhidden/a"])
def test_hidden_file_requires_explicit_allowed_directory(working_directory, path):
    with pytest.raises(NesError, match="hidden"):
        PathPolicy([], []).resolve_path(path, None)
    assert PathPolicy([working_directory], []).resolve_path(path, None).is_relative_to(working_directory)


def test_root_and_home_directories_are_not_allowed_by_default(working_directory, monkeypatch):
    for directory in ("/", Path.home()):
        monkeypatch.chdir(directory)
        assert PathPolicy([], []).allowed_directories == []


def test_private_paths_are_denied_except_own_scratch_directory(working_directory):
    private_paths = [working_directory / "key.pem", working_directory / "data"]
    policy = PathPolicy([working_directory], private_paths)
    scratch_directory = working_directory / "data/mine"
    assert policy.resolve_path("data/mine/a", scratch_directory)
    for path in ("key.pem", "data/theirs/a"):
        with pytest.raises(NesError):
            policy.resolve_path(path, scratch_directory)


def test_concurrent_ensure_token_creates_one_file_with_mode_0600(working_directory):
    assert find_token() == ""
    with ThreadPoolExecutor(8) as executor:
        (token,) = set(executor.map(lambda _: ensure_token(), range(8)))
    assert len(token) > 40 and token == find_token()
    assert list(get_token_path().parent.iterdir()) == [get_token_path()]
    assert stat.S_IMODE(get_token_path().stat().st_mode) == 0o600


def test_empty_token_does_not_disable_authentication(working_directory):
    get_token_path().parent.mkdir(parents=True)
    get_token_path().write_text("\n")
    with pytest.raises(NesError, match="1 to 1024"):
        ensure_token()
    assert Credentials("").validate_headers({"authorization": "Bearer "})


def test_credentials_repr_omits_secrets():
    assert "secret" not in repr(Credentials("secret", TlsConfig(None, b"public", b"secret")))


@pytest.fixture
def scratch_space(working_directory):
    with closing(ScratchSpace(limit_bytes=100_000)) as space:
        yield space


@pytest.mark.parametrize(
    ("announced_bytes", "expected_message"),
    [(4, "received 3 bytes .* announced 4"), (2, "received 3 bytes .* announced 2"), (100_001, "is full")],
)
def test_failed_upload_leaves_no_file(scratch_space, announced_bytes, expected_message):
    directory = scratch_space.create_client_directory()
    with pytest.raises(NesError, match=expected_message):
        scratch_space.store_file(directory / "a", announced_bytes, [b"abc"])
    assert not list(directory.iterdir())


def test_new_scratch_space_preserves_directory_of_running_worker(scratch_space):
    ScratchSpace(0).close()
    assert list(scratch_space.root.parent.iterdir()) == [scratch_space.root]


def test_sweep_releases_only_clients_with_expired_lease(scratch_space):
    now, released_ids = 0, []
    manager = LeaseManager(
        scratch_space, 10, lambda _, client_id: released_ids.append(client_id), lambda: now
    )
    directories = [
        manager.renew_lease("expired"),
        manager.renew_lease("renewed"),
        manager.renew_lease("extended", min_timeout=60),
    ]
    now = 11
    manager.renew_lease("renewed")
    manager.sweep_leases()
    assert released_ids == ["expired"]
    assert [directory.exists() for directory in directories] == [False, True, True]


def test_sweep_releases_largest_client_when_scratch_limit_is_exceeded(scratch_space):
    errors = {}
    manager = LeaseManager(scratch_space, 1000, lambda error, client: errors.update({client: error.message}))
    (manager.renew_lease("small") / "a").write_bytes(bytes(10_000))
    (manager.renew_lease("large") / "a").write_bytes(bytes(95_000))
    manager.sweep_leases()
    manager.sweep_leases()
    assert errors == {"large": scratch_space.make_limit_error().message}

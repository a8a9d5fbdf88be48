import hashlib
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from filelock import FileLock
from support.base_image import ensure_base_image

from nes_compose.distribution import list_pinned_requirements
from nes_compose.engine import find_compose_command, open_docker
from nes_compose.image import Image
from nes_core.errors import NesError

BUILD_DIRECTORY = Path(__file__).parents[2] / "build"


def pytest_collection_modifyitems(items):
    """Moves the `items` that use the `image` fixture to the front, so that these slow tests start first."""
    items.sort(key=lambda item: "image" not in getattr(item, "fixturenames", ()))


@pytest.fixture(scope="session")
def engine():
    with ExitStack() as stack:
        try:
            client = stack.enter_context(open_docker())
            find_compose_command()
        except NesError as error:
            pytest.skip(error.message)
        yield client


@pytest.fixture(scope="session")
def image(engine):
    """Builds the test image once for all test processes.

    Returns the environment variables NES_BASE_IMAGE and NES_WHEELS, which select the image.
    """
    BUILD_DIRECTORY.mkdir(exist_ok=True)
    with FileLock(BUILD_DIRECTORY / "image.lock"):
        base, wheels = ensure_base_image(engine), _ensure_wheels()
        tag = Image(base, wheels).ensure_built(engine)
        _remove_previous_image(engine, tag)
    return {"NES_BASE_IMAGE": base, "NES_WHEELS": str(wheels)}


@pytest.fixture
def environment(image, tmp_path):
    """Returns environment variables with `nes` and `systest` on PATH, and with no token or cluster record."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NES_")}
    return {
        **inherited,
        **image,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "XDG_CONFIG_HOME": str(tmp_path / "config"),
        "XDG_STATE_HOME": str(tmp_path / "state"),
    }


@pytest.fixture
def run_command(environment, tmp_path):
    def run_process(*arguments, status=0, stdin=""):
        result = subprocess.run(
            arguments, env=environment, cwd=tmp_path, input=stdin, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout[-8000:] + result.stderr[-8000:]
        return result

    return run_process


def _ensure_wheels():
    pins = list_pinned_requirements()
    wheel_directory = (
        BUILD_DIRECTORY / f"wheels-{hashlib.sha256(repr((sys.version, pins)).encode()).hexdigest()[:12]}"
    )
    if not wheel_directory.exists():
        temporary_directory = wheel_directory.with_suffix(".tmp")
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", temporary_directory]
        subprocess.run([sys.executable, "-m", "pip", *download, *pins], check=True)
        temporary_directory.rename(wheel_directory)
    return wheel_directory


def _remove_previous_image(engine, tag):
    """Removes the previous test run's image, unless that image is `tag` or a container uses it.

    Records `tag` for the next run. The image `tag` is retained, so that the next build reuses its layers.
    """
    tag_file = BUILD_DIRECTORY / "image-tag"
    previous_tag = tag_file.read_text() if tag_file.exists() else tag
    if (
        previous_tag != tag
        and engine.images.list(previous_tag)
        and not engine.containers.list(True, filters={"ancestor": previous_tag})
    ):
        engine.images.remove(previous_tag)
    tag_file.write_text(tag)

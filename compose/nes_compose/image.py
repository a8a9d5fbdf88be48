"""Builds the Docker image in which the workers and the test driver run."""

from __future__ import annotations

import hashlib
import io
import os
import sys
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING

from nes_compose import distribution
from nes_compose.compile_kernels import KERNEL_PACKAGE
from nes_core.errors import Code, NesError, SourceLocation

if TYPE_CHECKING:
    from docker import DockerClient

_KERNEL_FILES = (KERNEL_PACKAGE.replace(".", "/") + "/", "nes_compose/compile_kernels.py")
_COMMAND_DIRECTORY = "rest/usr/local/bin/"
_ERROR_LOG_LINE_COUNT = 20


class Image:
    """A Docker image that adds the installed Nestream distribution to `base`. `tag` is a content hash."""

    def __init__(self, base: str | None = None, wheels: Path | None = None) -> None:
        """Reads the build context and computes `tag`, without building the image.

        `base` defaults to NES_BASE_IMAGE, or else the official Python image. `wheels`, which defaults to
        NES_WHEELS, is a directory with the wheels of all dependencies, for a build without a network.
        """
        # The base has the local Python version, so that each pinned dependency has a wheel for it.
        official_image = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
        self.base = base or os.environ.get("NES_BASE_IMAGE") or official_image
        wheel_directory = wheels or os.environ.get("NES_WHEELS")
        self._wheels = Path(wheel_directory) if wheel_directory else None
        self._files = _read_context_files()
        digest = hashlib.sha256(self.base.encode())
        for name, content in sorted(self._files.items()):
            digest.update(f"\0{name}\0{len(content)}\0".encode() + content)
        self.tag = f"nestream:{digest.hexdigest()[:16]}"

    def ensure_built(
        self, client: DockerClient, report_progress: Callable[[str], object] = lambda _: None
    ) -> str:
        """Builds the image unless it exists in the Docker engine of `client`, and returns `tag`.

        `report_progress` is called with a message when a build starts.
        """
        if client.images.list(self.tag):
            return self.tag
        report_progress(f"Building {self.tag} on {self.base}; a first build takes a few minutes")
        with TemporaryFile() as context:
            self.write_context(context)
            context.seek(0)
            events = client.api.build(
                fileobj=context,
                custom_context=True,
                tag=self.tag,
                buildargs={"BASE": self.base},
                network_mode="none" if self._wheels else None,
                forcerm=True,
                rm=True,
                decode=True,
            )
            output = ""
            for event in events:
                output += event.get("stream", "")
                if "error" in event:
                    lines = "\n".join([*output.splitlines()[-_ERROR_LOG_LINE_COUNT:], event["error"]])
                    hint = "without a network, set NES_BASE_IMAGE and NES_WHEELS"
                    raise NesError(Code.DistributedFailure, f"cannot build the image ({hint}):\n{lines}")
        return self.tag

    def write_context(self, target: IO[bytes]) -> None:
        """Writes the Docker build context, including any wheels, to `target` as a tar archive."""
        contents = dict(self._files)
        wheels = sorted(self._wheels.glob("*.whl")) if self._wheels else []
        if self._wheels:
            if not wheels:
                raise NesError(
                    Code.CannotLoadConfig,
                    "the wheel directory contains no *.whl file",
                    SourceLocation(str(self._wheels)),
                )
            contents["dependencies/requirements.txt"] += b"--no-index\n--find-links .\n"
        with tarfile.open(fileobj=target, mode="w") as archive:
            for name, content in sorted(contents.items()):
                _add_file(archive, name, content)
            for wheel in wheels:
                _add_file(archive, f"dependencies/{wheel.name}", wheel.read_bytes())


def _read_context_files() -> Mapping[str, bytes]:
    package_files = distribution.read_package_files()
    contents = {
        "Dockerfile": package_files["nes_compose/Dockerfile"],
        "dependencies/requirements.txt": "".join(
            f"{pin}\n" for pin in distribution.list_pinned_requirements()
        ).encode(),
    }
    for name, content in package_files.items():
        layer = "kernels" if name.startswith(_KERNEL_FILES) else "rest/opt/nestream/packages"
        contents[f"{layer}/{name}"] = content
    return contents | {
        _COMMAND_DIRECTORY + name: script for name, script in distribution.render_console_scripts().items()
    }


def _add_file(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    entry.mode = 0o755 if name.startswith(_COMMAND_DIRECTORY) else 0o644
    archive.addfile(entry, io.BytesIO(content))

"""Tests the runtime environment of Python processes in the Docker image."""

import pytest

from nes_compose.image import Image

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def run_python(engine, image):
    tag = Image(image["NES_BASE_IMAGE"]).tag

    def run_python(code, **options):
        output = engine.containers.run(
            tag, ["python", "-c", code], remove=True, network_mode="none", **options
        )
        return output.decode().strip()

    return run_python


def test_default_thread_count_respects_container_cpu_quota(run_python):
    code = "from nes_worker.runtime.thread_pool import ComputeThreadPool as Pool; print(Pool().thread_count)"
    assert run_python(code, nano_cpus=1_000_000_000) == "1"


def test_onnx_runtime_telemetry_is_disabled(run_python):
    assert run_python("import os; print(os.environ.get('ORT_DISABLE_TELEMETRY'))") == "1"

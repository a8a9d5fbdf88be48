"""Regenerates the stubs in nes_proto/ from the .proto files.

Usage: `python proto/generate.py [OUTPUT_DIRECTORY]`
"""

import subprocess
import sys
import sysconfig
from pathlib import Path

PROTO_DIRECTORY = Path(__file__).resolve().parent


def generate_stubs(output_directory: Path) -> None:
    scripts_directory = Path(sysconfig.get_path("scripts"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path=nes_proto={PROTO_DIRECTORY}"]
    protoc += [f"--plugin={scripts_directory / name}" for name in ("protoc-gen-mypy", "protoc-gen-mypy_grpc")]
    message_flags = [f"--python_out={output_directory}", f"--mypy_out=quiet:{output_directory}"]
    service_flags = [f"--grpc_python_out={output_directory}", f"--mypy_grpc_out=quiet:{output_directory}"]
    subprocess.run([*protoc, *message_flags, "nes_proto/plan.proto"], check=True)
    subprocess.run([*protoc, *message_flags, *service_flags, "nes_proto/worker.proto"], check=True)


if __name__ == "__main__":
    generate_stubs(Path(sys.argv[1]) if len(sys.argv) > 1 else PROTO_DIRECTORY)

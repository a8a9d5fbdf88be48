"""The entry point of a supervisor process, which reads its `StartRequest` from standard input."""

from __future__ import annotations

import os
import pickle
import sys
import traceback

from nes_core.system.cli import prepare_process
from nes_core.system.secrets import configure_redacted_logging
from nestream.cli.detached.launch import StartRequest
from nestream.cli.detached.status_file import JobStatusFile
from nestream.cli.script_flags import get_checkpoint_options, open_script, parse_source


def _run_supervisor() -> None:
    prepare_process()
    configure_redacted_logging("%(message)s")
    request: StartRequest = pickle.load(sys.stdin.buffer)
    # Write-only, as under nohup: a query that reads standard input fails instead of reading EOF.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 0)
    from nestream.cli.detached.supervisor import Supervisor

    script = open_script(parse_source(request.source), request.args, **get_checkpoint_options(request.args))
    Supervisor(JobStatusFile(request.name)).supervise_script(script)
    sys.stdout.flush()


if __name__ == "__main__":
    try:
        _run_supervisor()
    except BaseException:
        traceback.print_exc()
    finally:
        # A normal exit would wait for threads that are blocked in a connector.
        os._exit(0)

"""The flags that select a script or project and its checkpoints, and the loading of its statements."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nes_core.errors import Code, NesError, SourceLocation, locate_errors
from nes_core.system.cli import parse_json_object
from nestream.cli.session_flags import open_session

if TYPE_CHECKING:
    from nes_coordinator.sql.statements import Statement
    from nestream.session import Session

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}


class ScriptText(NamedTuple):
    text: str
    origin: SourceLocation


def add_script_flags(parser: argparse.ArgumentParser) -> None:
    add_exclusive = parser.add_mutually_exclusive_group(required=True).add_argument
    add_exclusive(
        "script",
        nargs="?",
        metavar="SCRIPT",
        help="a file of statements, - for standard input, or a project's directory",
    )
    add_exclusive("-c", "--command", metavar="SQL", help="the statements themselves")
    add = parser.add_argument
    add("--target", metavar="T", help="for a project: one of the targets in its nestream.toml")
    add(
        "--vars",
        type=parse_json_object,
        default={},
        metavar="JSON",
        help="for a project: values of its variables",
    )


def add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--checkpoint-dir", type=Path, metavar="D", help="keep checkpoints there, and resume from them")
    add(
        "--checkpoint-interval", type=_parse_duration, metavar="TIME", help="such as 50ms or 2m (default: 5s)"
    )


def _parse_duration(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) ?(ms|s|m|min|h)", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(
            f"expected a positive duration with its unit, such as 50ms, 5s, 2m or 1h; got {text!r}"
        )
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def get_checkpoint_options(args: argparse.Namespace) -> dict[str, Any]:
    if args.checkpoint_interval and not args.checkpoint_dir:
        raise NesError(Code.InvalidConfigParameter, "--checkpoint-interval needs --checkpoint-dir")
    options = {"checkpoint_dir": args.checkpoint_dir, "checkpoint_interval": args.checkpoint_interval}
    return {name: value for name, value in options.items() if value}


def read_script(args: argparse.Namespace) -> Sequence[Statement] | Path:
    """Returns the parsed statements of `args.script` or `args.command`, or a project's directory."""
    return parse_source(read_source(args))


def parse_source(source: ScriptText | Path) -> Sequence[Statement] | Path:
    from nes_coordinator.sql import parse_script

    return source if isinstance(source, Path) else parse_script(source.text, source.origin)


def read_source(args: argparse.Namespace) -> ScriptText | Path:
    """Returns the text of `args.script` or `args.command`, or the path if `args.script` is a directory."""
    if args.script not in (None, "-") and Path(args.script).is_dir():
        return Path(args.script).resolve()
    if args.target or args.vars:
        raise NesError(Code.InvalidConfigParameter, "--target and --vars need a project, and not a script")
    if args.script is None:
        return ScriptText(args.command, SourceLocation("<command>", 1, 1))
    name = "<stdin>" if args.script == "-" else args.script
    return ScriptText(_read_script_text(args.script, SourceLocation(name)), SourceLocation(name, 1, 1))


@contextlib.contextmanager
def open_script(
    script: Sequence[Statement] | Path, args: argparse.Namespace, **options: Any
) -> Iterator[tuple[Session, Sequence[Statement]]]:
    """Opens a session from the flags `args`, and yields the session and the statements of `script`.

    If `script` is a project directory, the statements are its compiled sink queries. `options` are passed to
    `Session`.
    """
    if not isinstance(script, Path):
        with open_session(args, **options) as session:
            yield session, script
        return

    from nes_coordinator.project.compiler import ProjectCompiler
    from nes_coordinator.project.loader import load_nestream_project

    project = load_nestream_project(script, args.vars, args.target)
    # Embedded workers read and write relative to the working directory.
    with (
        open_session(args, project.settings, catalog=project.catalog, **options) as session,
        contextlib.chdir(project.root),
    ):
        queries = ProjectCompiler(project, session.settings).compile_sink_queries()
        # Plan every query first, so that no sink is opened if any model is invalid.
        for query in queries:
            with locate_errors(query.location):
                session.plan_query(query)
        yield session, queries


def _read_script_text(script: str, location: SourceLocation) -> str:
    try:
        if script == "-":
            return sys.stdin.buffer.read().decode("utf-8-sig")
        return Path(script).read_text(encoding="utf-8-sig")
    except OSError as error:
        if re.match(r"\s*(SELECT|WITH|CREATE|SHOW|EXPLAIN)\s", script, re.IGNORECASE):
            raise NesError(Code.CannotLoadConfig, "SCRIPT is a file; put -c before statements") from None
        raise NesError(Code.CannotLoadConfig, f"cannot read the script: {error.strerror}", location) from None
    except UnicodeDecodeError:
        raise NesError(
            Code.CannotLoadConfig, "the script is not UTF-8 text; save it as UTF-8", location
        ) from None

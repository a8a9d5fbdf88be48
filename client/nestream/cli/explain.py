"""The `nes explain` subcommand, which prints the plan of each query as a diagram."""

from __future__ import annotations

import argparse

from nes_core.errors import Code, NesError, locate_errors
from nestream.cli.script_flags import add_script_flags, open_script, read_script
from nestream.cli.session_flags import add_session_flags

HELP = "Draws each query's plan on the topology, and runs nothing."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_script_flags(parser)
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("text", "mermaid"),
        default="text",
        help="boxes for a terminal, or a Mermaid flowchart (default: text)",
    )
    add_session_flags(parser)


def run(args: argparse.Namespace) -> None:
    from nes_coordinator.explain import mermaid_picture, terminal_picture
    from nes_coordinator.sql.statements import Drop, Explain, ObjectType, Query, Show
    from nes_core.system.terminal import escape_to_single_line
    from nestream.cli.output import write_line

    render_diagram, comment_prefix = (
        (mermaid_picture, "%%") if args.format == "mermaid" else (terminal_picture, "--")
    )
    diagrams = []
    with open_script(read_script(args), args) as (session, statements):
        for statement in statements:
            match statement:
                case (Query() as query) | Explain(query):
                    with locate_errors(statement.location):
                        diagrams.append(
                            (statement.location, render_diagram(session.plan_query(query), session.topology))
                        )
                case Show() | Drop(ObjectType.QUERY):
                    pass
                case _:
                    session.execute(statement)
    if not diagrams:
        raise NesError(Code.InvalidStatement, "there is no query to explain")
    titled = (
        f"{comment_prefix} {escape_to_single_line(str(location))}\n{diagram}"
        for location, diagram in diagrams
    )
    write_line("\n\n".join(titled) if len(diagrams) > 1 else diagrams[0][1])

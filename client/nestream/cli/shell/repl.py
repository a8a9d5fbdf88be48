"""The read-eval-print loop. An error or Ctrl-C aborts the current input, and the session continues."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer
from prompt_toolkit.output import create_output
from pygments.lexers.sql import SqlLexer  # type: ignore[import-untyped]

from nes_coordinator.script_runner import is_background_query
from nes_coordinator.sql import parse_script
from nes_coordinator.sql.statements import Query, Statement
from nes_core.errors import NesError, SourceLocation, locate_errors
from nes_core.system.version import get_version
from nestream.cli.output import print_to_stderr
from nestream.cli.printing import ResultPrinter
from nestream.cli.shell.completion import SqlCompleter
from nestream.cli.shell.history import open_history
from nestream.cli.shell.statement_reader import is_input_complete
from nestream.session import Session

if TYPE_CHECKING:
    from nes_coordinator.jobs.handle import QueryHandle

_HELP = """\
SELECT * FROM 'file.csv' WHERE ...;      print rows as they come; INTO writes them to a sink
CREATE LOGICAL SOURCE | PHYSICAL SOURCE | SINK | MODEL | WORKER ...;
SHOW LOGICAL SOURCES | PHYSICAL SOURCES | SINKS | MODELS | QUERIES | WORKERS [FORMAT JSON];
DROP QUERY WHERE ID = '1';               sources, sinks and models can be dropped too
EXPLAIN SELECT ...;
Tab completes, Up and Ctrl-R recall, Ctrl-C stops a query, and Ctrl-D or "exit" leaves."""
_EXIT_COMMANDS = ("exit", "quit", "\\q")


class Repl:
    def __init__(self, session: Session, printer: ResultPrinter) -> None:
        self._session = session
        self._printer = printer
        self._background_queries: list[QueryHandle] = []
        self._prompt = PromptSession[str](
            "nes> ",
            multiline=True,
            prompt_continuation="...> ",
            history=open_history(),
            completer=SqlCompleter(session.catalog),
            complete_while_typing=False,
            lexer=PygmentsLexer(SqlLexer),
            key_bindings=self._create_key_bindings(),
            output=create_output(sys.stderr, always_prefer_tty=True),
        )

    def run_loop(self) -> None:
        print_to_stderr(f'Nestream {get_version()}. End a statement with ";". Type "help" for more.')
        while True:
            try:
                self._report_ended_queries()
                text = self._prompt.prompt()
                if _normalize_command(text) in _EXIT_COMMANDS:
                    break
                self._evaluate_input(text)
            except EOFError:
                break
            except KeyboardInterrupt:
                pass
        self._report_ended_queries()
        for query in self._background_queries:
            print_to_stderr(f'stopping query {query.id}; "nes start" runs one that outlives the command')

    def _create_key_bindings(self) -> KeyBindings:
        bindings = KeyBindings()

        def is_ready() -> bool:
            text = self._prompt.default_buffer.text
            searching = self._prompt.app.layout.is_searching
            return not searching and (
                _normalize_command(text) in ("help", *_EXIT_COMMANDS) or is_input_complete(text)
            )

        @bindings.add("enter", filter=Condition(is_ready))
        def _(event: KeyPressEvent) -> None:
            event.current_buffer.validate_and_handle()

        return bindings

    def _evaluate_input(self, text: str) -> None:
        if _normalize_command(text) == "help":
            print_to_stderr(_HELP)
            return
        try:
            for statement in parse_script(text, SourceLocation("<input>", 1, 1)):
                with locate_errors(statement.location):
                    self._execute_statement(statement)
        except BrokenPipeError:
            raise
        except Exception as error:
            print_to_stderr(NesError.from_exception(error))

    def _execute_statement(self, statement: Statement) -> None:
        if not isinstance(statement, Query):
            self._printer.print_result(self._session.execute(statement))
            return
        with ExitStack() as cleanup:
            try:
                with _defer_first_interrupt():
                    query = self._session.submit_query(self._session.plan_query(statement), statement.id)
                    cleanup.callback(query.stop)
                self._printer.print_result(query)
            except KeyboardInterrupt:
                print_to_stderr("\nstopped")
                raise
            if is_background_query(query.plan):
                cleanup.pop_all()
                self._background_queries.append(query)
                print_to_stderr(
                    f"query {query.id} runs in the background; DROP QUERY WHERE ID = '{query.id}' stops it"
                )

    def _report_ended_queries(self) -> None:
        for query in self._background_queries.copy():
            try:
                if not query.wait(0):
                    continue
                print_to_stderr(f"query {query.id} has {query.status().state.name.lower()}")
            except NesError as error:
                print_to_stderr(f"query {query.id} has failed: {error}")
            self._background_queries.remove(query)


def _normalize_command(text: str) -> str:
    return text.strip().removesuffix(";").lower()


@contextmanager
def _defer_first_interrupt() -> Iterator[None]:
    """Postpones the first SIGINT to the end of the `with` block.

    The first query imports the engine, and a library whose import was interrupted may fail to import again.
    """
    interrupted = False

    def record_interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, previous_handler)

    previous_handler = signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if interrupted:
        raise KeyboardInterrupt

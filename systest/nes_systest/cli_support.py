"""Error handling and argument types shared by the `systest` and `modeltest` commands."""

from __future__ import annotations

import argparse
import io
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from nes_core.errors import Code, NesError, SourceLocation, format_value_for_error
from nes_core.system.cli import prepare_process
from nes_core.system.recursion import raised_recursion_limit

Number = TypeVar("Number", int, float)


@raised_recursion_limit
def run_with_error_handling(command: Callable[[], int], error_status: int) -> int:
    """Calls `command`, and returns its exit status.

    If `command` raises, prints the error and returns `error_status`, or 130 for `KeyboardInterrupt`.
    """
    prepare_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except OSError as error:
        location = SourceLocation(str(error.filename)) if error.filename else None
        print(NesError(Code.TestException, error.strerror or str(error), location), file=sys.stderr)
    except Exception as error:
        logging.getLogger(__name__).debug("the run failed", exc_info=True)
        print(NesError.from_exception(error), file=sys.stderr)
    return error_status


def make_range_parser(minimum: Number, maximum: Number) -> Callable[[str], Number]:
    """Returns an argparse type that accepts a number of `minimum`'s type, from `minimum` to `maximum`."""
    description = "an integer" if isinstance(minimum, int) else "a number"

    def parse_number(text: str) -> Number:
        with suppress(ValueError):
            if minimum <= (value := type(minimum)(text)) <= maximum:
                return value
        raise argparse.ArgumentTypeError(
            f"expected {description} from {minimum:.0f} to {maximum:.0f}, got {format_value_for_error(text)}"
        )

    return parse_number

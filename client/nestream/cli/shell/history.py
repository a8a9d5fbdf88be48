"""The REPL's input history, which is stored in the user's state directory."""

from __future__ import annotations

import re

from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from nes_core.connectors.registry import SINK_PREFIX, SOURCE_PREFIX, get_declared_secret_keys
from nes_core.plan import ConnectorConfig
from nes_core.system.secrets import find_secret_values
from nes_core.system.state_directory import get_state_directory
from nestream.cli.output import print_to_stderr


def open_history() -> History:
    path = get_state_directory() / "history"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        print_to_stderr(f"the history is not kept, because {path} cannot be written: {error.strerror}")
        return InMemoryHistory()
    return _SecretFilteringHistory(path)


class _SecretFilteringHistory(FileHistory):
    """A `FileHistory` that does not persist entries for which `can_contain_secret` is true."""

    def store_string(self, string: str) -> None:
        if not can_contain_secret(string):
            super().store_string(string)


def can_contain_secret(text: str) -> bool:
    """Returns whether `text` contains the key of a secret option, or a URI with a password.

    `text` is scanned instead of parsed, because a statement with a syntax error may contain a password too.
    """
    unquoted_text = re.sub('["`]', "", text.upper())
    words = re.findall(r"\w+(?:\.\w+)*", unquoted_text)
    secret_keys = {
        key
        for prefix in (SOURCE_PREFIX, SINK_PREFIX)
        if prefix in unquoted_text
        for connector in {*re.findall(r"\b(?:FROM|JOIN|INTO|TYPE)\s+(\w+)", unquoted_text)}
        for key in get_declared_secret_keys(ConnectorConfig(connector, {}), prefix)
    }
    return bool(find_secret_values(dict.fromkeys(words, "") | {"": text}, secret_keys))

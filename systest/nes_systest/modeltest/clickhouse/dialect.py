"""Defines a tokenizer for the quoting and comment syntax of ClickHouse SQL."""

from __future__ import annotations

import re
from typing import ClassVar

from sqlglot.tokenizer_core import TokenType

from nes_coordinator.sql.tokenizer import BaseTokenizer


class ClickHouseTokenizer(BaseTokenizer):
    """Tokenizes ClickHouse SQL without keywords, since sqlglot's dialect merges multi-word keywords."""

    COMMENTS: ClassVar = ["--", "#", ("/*", "*/")]
    COMMENTS_TERMINATE_AT_NEWLINE_ONLY = True
    IDENTIFIER_ESCAPES: ClassVar = ["\\"]
    HEREDOC_STRINGS: ClassVar = ["$"]
    HEREDOC_TAG_PATTERN = re.compile(r"\w*")
    SINGLE_TOKENS: ClassVar = {**BaseTokenizer.SINGLE_TOKENS, "$": TokenType.HEREDOC_STRING}
    VAR_SINGLE_TOKENS: ClassVar = {"$"}

"""Parses the headers `MODEL (key value, ...);` and `TEST (key value, ...);`."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from nes_coordinator.project.text import SqlText
from nes_core.errors import NesError, format_suggestion

_TOKEN = re.compile(
    r"""\s*+(?:(?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(?P<word>[^\s()\[\],:{}"']++)|(?P<symbol>.))""",
    re.DOTALL,
)
_END = re.compile(r"\s*;")
_CONSTANTS = {"true": True, "false": False, "null": None}
_MAX_NESTING_DEPTH = 50


def read_header(sql: SqlText, keyword: str, allowed_keys: Collection[str]) -> tuple[dict[str, Any], SqlText]:
    """Parses the `keyword` header at the start of `sql`, and returns its entries and the remaining SQL.

    Comments may precede the header. A top-level key that is not in `allowed_keys` raises.
    """
    start = next((token.start for token in sql.scan_tokens()), 0)
    opening = re.compile(rf"{keyword}\s*\(").match(sql.text, start)
    if not opening:
        raise sql.make_error(f'expected a header, "{keyword} (...);"', start)
    parser = _HeaderParser(sql, opening.end())
    entries = parser.parse_entries(0, allowed_keys)
    if not (end := _END.match(sql.text, parser.offset)):
        raise sql.make_error(f'expected ";" after the {keyword} header', parser.offset)
    return entries, sql.extract_range(end.end())


class _HeaderParser:
    def __init__(self, sql: SqlText, offset: int) -> None:
        self._sql = sql
        self.offset = offset

    def accept_symbol(self, symbol: str) -> bool:
        match = _TOKEN.match(self._sql.text, self.offset)
        if match and match["symbol"] == symbol:
            self.offset = match.end()
            return True
        return False

    def parse_entries(self, depth: int, allowed_keys: Collection[str] | None = None) -> dict[str, Any]:
        entries = {}
        while not self.accept_symbol(")"):
            if self.accept_symbol(","):
                continue
            match = self._consume_token()
            if not (key := match["word"]):
                raise self._make_error('expected a key without quotes, or ")"', match)
            if self.accept_symbol(":"):
                raise self._make_error(f'write "{key} value", without a colon', match)
            if allowed_keys is not None and key not in allowed_keys:
                raise self._make_error(f'unknown key "{key}"{format_suggestion(key, allowed_keys)}', match)
            entries[key] = self._parse_value(key, depth + 1)
        return entries

    def _parse_value(self, key: str, depth: int) -> Any:
        match = self._consume_token()
        if depth > _MAX_NESTING_DEPTH:
            raise self._make_error(f"a header may nest at most {_MAX_NESTING_DEPTH} levels deep", match)
        if match["string"]:
            return re.sub(r"\\(.)", r"\1", match["string"][1:-1], flags=re.DOTALL)
        if word := match["word"]:
            return {word: self.parse_entries(depth)} if self.accept_symbol("(") else _parse_scalar(word)
        if match["symbol"] == "(":
            return self.parse_entries(depth)
        if match["symbol"] != "[":
            raise self._make_error(
                f'expected a value for "{key}": a word, "text", [a, list] or (a map)', match
            )
        items = []
        while not self.accept_symbol("]"):
            if not self.accept_symbol(","):
                items.append(self._parse_value(key, depth + 1))
        return items

    def _consume_token(self) -> re.Match[str]:
        if not (match := _TOKEN.match(self._sql.text, self.offset)):
            raise self._sql.make_error("the header is never closed", self.offset)
        self.offset = match.end()
        if match["symbol"] in ("'", '"'):
            raise self._make_error(f"this {match['symbol']} is never closed", match)
        if match["word"] and self._sql.text.startswith(("'", '"'), self.offset):
            raise self._make_error("an unquoted value cannot contain a quote; quote the whole value", match)
        return match

    def _make_error(self, message: str, match: re.Match[str]) -> NesError:
        return self._sql.make_error(message, match.start(match.lastgroup or 0))


def _parse_scalar(word: str) -> Any:
    if re.fullmatch(r"[+-]?[0-9]+", word):
        return int(word)
    if re.fullmatch(r"[+-]?([0-9]+\.[0-9]*|\.[0-9]+)", word):
        return float(word)
    return _CONSTANTS.get(word, word)

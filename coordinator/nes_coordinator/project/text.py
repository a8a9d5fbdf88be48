"""SQL text and tokens whose source locations are preserved across edits.

Models are changed only by replacing token ranges. Parsing and printing them again would change their meaning.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from nes_coordinator.sql.source_text import SourceText, SpanKind
from nes_core.errors import Code, NesError, SourceLocation
from nes_core.traversal import iter_preorder

if TYPE_CHECKING:
    # Commands that read no SQL import this module, and must not load sqlglot.
    from nes_coordinator.sql.tokenizer import BaseTokenizer

TextEdit: TypeAlias = tuple[int, int, str]
"""The start offset, end offset and replacement text of one edit."""

_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_WORD_OR_SYMBOL = re.compile(r"(?P<word>\w+)|::|->|\S")


class TokenKind(Enum):
    WORD = auto()
    SYMBOL = auto()
    STRING = auto()
    QUOTED_IDENTIFIER = auto()
    UNTERMINATED = auto()
    """The opening delimiter of a string, quoted identifier or comment that has no closing one."""


_TOKEN_KINDS = {
    SpanKind.STRING: TokenKind.STRING,
    SpanKind.QUOTED_IDENTIFIER: TokenKind.QUOTED_IDENTIFIER,
    SpanKind.UNTERMINATED: TokenKind.UNTERMINATED,
}


class Token(NamedTuple):
    kind: TokenKind
    text: str
    start: int
    end: int

    @property
    def keyword(self) -> str:
        return self.text.upper()

    @property
    def name(self) -> str:
        """The text without its quotes and escapes."""
        if self.kind not in (TokenKind.STRING, TokenKind.QUOTED_IDENTIFIER):
            return self.text
        quote = re.escape(self.text[0])
        return re.sub(rf"\\(.)|{quote}({quote})", lambda match: match[1] or match[2], self.text[1:-1])


@dataclass(frozen=True)
class TokenTree:
    """A token, or an opening bracket with the tokens up to its closing bracket as `children`."""

    token: Token
    end: int
    children: Sequence[TokenTree] = ()

    @property
    def start(self) -> int:
        return self.token.start

    @property
    def keyword(self) -> str:
        return self.token.keyword


class _Segment(NamedTuple):
    """Maps the text from `offset` up to the next segment to the parent text."""

    offset: int
    parent_offset: int
    is_copied: bool
    """Whether the segment is copied from the parent. If false, all its offsets map to `parent_offset`."""


@dataclass(frozen=True)
class SqlText:
    text: str
    tokenizer_class: type[BaseTokenizer]
    file: str
    parent: SqlText | None = None
    """The text from which this text was extracted or edited, or None for a whole file."""
    segments: Sequence[_Segment] = ()

    @staticmethod
    def read(path: Path, tokenizer_class: type[BaseTokenizer]) -> SqlText:
        return SqlText(read_text(path), tokenizer_class, format_path(path))

    def get_location(self, offset: int = 0) -> SourceLocation:
        """Returns the file location of `offset`. Replacement text maps to the start of the replaced range."""
        if self.parent is None:
            return self._source_text.get_location(offset)
        segment = self.segments[bisect_right(self.segments, offset, key=lambda each: each.offset) - 1]
        distance = offset - segment.offset if segment.is_copied else 0
        return self.parent.get_location(segment.parent_offset + distance)

    @cached_property
    def _source_text(self) -> SourceText:
        return SourceText(self.text, SourceLocation(self.file))

    def make_error(self, message: str, offset: int = 0, code: Code = Code.InvalidQuerySyntax) -> NesError:
        return NesError(code, message, self.get_location(offset))

    def extract_range(self, start: int, end: int | None = None) -> SqlText:
        return replace(self, text=self.text[start:end], parent=self, segments=[_Segment(0, start, True)])

    def apply_edits(self, edits: Iterable[TextEdit]) -> SqlText:
        """Returns this text with `edits` applied. `edits` must be sorted by offset and must not overlap."""
        texts, segments, length, previous_end = [], [_Segment(0, 0, True)], 0, 0
        for start, end, replacement in edits:
            texts += [self.text[previous_end:start], replacement]
            length += start - previous_end + len(replacement)
            segments += [_Segment(length - len(replacement), start, False), _Segment(length, end, True)]
            previous_end = end
        if not texts:
            return self
        return replace(self, text="".join(texts) + self.text[previous_end:], parent=self, segments=segments)

    def scan_tokens(self, start: int = 0) -> Iterator[Token]:
        """Yields the tokens from the offset `start`, without comments."""
        for span in self.tokenizer_class().scan_spans(self.text, start):
            if span.kind is not SpanKind.UNQUOTED:
                yield Token(_TOKEN_KINDS[span.kind], self.text[span.start : span.end], span.start, span.end)
                continue
            for match in _WORD_OR_SYMBOL.finditer(self.text, span.start, span.end):
                yield Token(TokenKind.WORD if match["word"] else TokenKind.SYMBOL, match[0], *match.span())

    @cached_property
    def nodes(self) -> Sequence[TokenTree]:
        """The tokens, nested by their brackets."""
        level: list[TokenTree] = []
        stack: list[tuple[Token, list[TokenTree]]] = []
        for token in self.scan_tokens():
            if token.kind is TokenKind.UNTERMINATED:
                raise self.make_error(f"this {token.text} is never closed", token.start)
            if token.text in _CLOSING_BRACKETS:
                stack.append((token, level))
                level = []
            elif token.text in _CLOSING_BRACKETS.values():
                if not stack or _CLOSING_BRACKETS[stack[-1][0].text] != token.text:
                    raise self.make_error(f'this "{token.text}" closes nothing', token.start)
                children = level
                opening_bracket, level = stack.pop()
                level.append(TokenTree(opening_bracket, token.end, children))
            else:
                level.append(TokenTree(token, token.end))
        if stack:
            raise self.make_error(f'this "{stack[-1][0].text}" is never closed', stack[-1][0].start)
        return level

    def get_text(self, nodes: Sequence[TokenTree]) -> str:
        """Returns the text from the start of the first of `nodes` to the end of the last."""
        return self.text[nodes[0].start : nodes[-1].end]


def iter_levels(nodes: Sequence[TokenTree]) -> Iterator[Sequence[TokenTree]]:
    """Yields `nodes`, and the children of every bracket at any depth within them."""
    return iter_preorder(
        nodes, lambda level: [node.children for node in reversed(level) if node.children], distinct=False
    )


def split_nodes(nodes: Sequence[TokenTree], *separators: str) -> list[list[TokenTree]]:
    """Splits `nodes` at the keywords or symbols in `separators`, and omits empty groups."""
    groups: list[list[TokenTree]] = [[]]
    for node in nodes:
        if node.keyword in separators:
            groups.append([])
        else:
            groups[-1].append(node)
    return [group for group in groups if group]


def format_path(path: Path) -> str:
    """Formats `path` for a message, as a relative path if `path` is inside the working directory."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise NesError(
            Code.CannotLoadConfig, f"cannot read the file: {cause}", SourceLocation(format_path(path))
        ) from None

"""Tests `BaseTokenizer.scan_spans`, which tokenizes SQL for checkpoint fingerprints and project files."""

import pytest

from nes_coordinator.checkpoints.fingerprint import _tokenize_query
from nes_coordinator.sql.source_text import SpanKind
from nes_coordinator.sql.tokenizer import BaseTokenizer


def get_spans(text):
    return [(kind, text[start:end]) for kind, start, end in BaseTokenizer().scan_spans(text)]


@pytest.mark.parametrize(
    ("text", "expected_words"),
    [
        ("a<=1.5e-3", ["A", "<", "=", "1.5E", "-", "3"]),
        ("size 1.5s, .5", ["SIZE", "1.5S", ",", ".", "5"]),
        ("group/* ' */by t1.a -- \"", ["GROUP", "BY", "T1", ".", "A"]),
        (r"""n'a''\'b'||"c""d"::`e`""", ["N", r"'a''\'b'", "|", "|", '"c""d"', ":", ":", "`e`"]),
    ],
)
def test_fingerprint_words_match_checkpoint_format_1(text, expected_words):
    assert _tokenize_query(text) == expected_words


def test_scan_spans_handles_long_multiline_string_and_comment():
    lines = "x\n" * 1000
    assert get_spans(f"a '{lines}' /*{lines}*/ b") == [
        (SpanKind.UNQUOTED, "a"),
        (SpanKind.STRING, f"'{lines}'"),
        (SpanKind.UNQUOTED, "b"),
    ]


@pytest.mark.parametrize("delimiter", ["'", '"', "`", "/*"])
def test_scan_continues_after_unterminated_delimiter(delimiter):
    assert get_spans(f"a {delimiter} b") == [
        (SpanKind.UNQUOTED, "a"),
        (SpanKind.UNTERMINATED, delimiter),
        (SpanKind.UNQUOTED, "b"),
    ]

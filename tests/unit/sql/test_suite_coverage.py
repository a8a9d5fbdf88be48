"""Tests that the `.test` suite covers every function, and every error code that a query can raise."""

import re
from pathlib import Path

from nes_coordinator.functions.aggregates import AGGREGATES
from nes_coordinator.functions.scalars import ALIASES, TYPING_RULES
from nes_core.errors import Code

FILES = sorted((Path(__file__).parents[2] / "systests").rglob("*.test"))
SUITE = re.sub(r"^#.*", "", "\n".join(file.read_text() for file in FILES), flags=re.MULTILINE)
CASES = re.findall(r"^(?:SELECT|WITH|VALUES)\b(?:.+\n)+", SUITE, re.MULTILINE | re.IGNORECASE)
QUERIES_WITH_ROWS = "\n".join(case.partition("----")[0] for case in CASES if "\nERROR" not in case).upper()

SPELLINGS = {
    **{symbol: rf"\w {re.escape(symbol)} \w" for symbol in TYPING_RULES if not symbol.isidentifier()},
    **{word: rf"\b{word}\b" for word in ("AND", "OR", "NOT", "IN", "BETWEEN", "CASE", "LIKE", "ILIKE")},
    "NEG": r" -[A-Z(]",
    "IS_DISTINCT_FROM": "IS DISTINCT FROM",
}

# No query in a `.test` file can raise these error codes.
UNREACHABLE_CODES = {
    "files and declarations": (1001, 1002, 2031, 2041, 2042, 2301, 10000),
    "a sink's file, which the driver chooses": (4004,),
    "query ids": (2035, 5000),
    "failing workers": (2020, 2303, 3003, 5002, 5003, 5005, 9999),
    "checkpoints": (5100, 5101),
    "known by name only": (2034, 2302, 3000, 9003),
}


def test_every_function_has_case_with_result_rows():
    patterns = {name: SPELLINGS.get(name, rf"\b{name}\(") for name in (*TYPING_RULES, *ALIASES, *AGGREGATES)}
    assert [name for name, pattern in patterns.items() if not re.search(pattern, QUERIES_WITH_ROWS)] == []


def test_every_reachable_error_code_has_case():
    expected = {*re.findall(r"^ERROR (\w+)", SUITE, re.MULTILINE)}
    excluded_codes = {code for codes in UNREACHABLE_CODES.values() for code in codes}
    reachable = [code for code in Code if code not in excluded_codes]
    assert [code for code in reachable if not {code.name, str(code.value)} & expected] == []

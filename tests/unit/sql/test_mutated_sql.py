"""Fuzzes the planner: any statement must yield a placed plan or a `NesError` with a specific code."""

import random
import re
from collections import Counter

import pytest
from hypothesis import settings

from nes_coordinator.explain import explain_query
from nes_coordinator.sql import parse_script
from nes_coordinator.sql.statements import EXPLAIN_FORMATS, EXPLAIN_STAGES, Query
from nes_core.errors import Code, NesError, SourceLocation
from nestream.session import Session

DECLARATIONS = """
CREATE LOGICAL SOURCE s(id UINT64 NOT NULL, v INT32, f FLOAT32, t VARSIZED, c CHAR, b BOOLEAN, ts UINT64);
CREATE PHYSICAL SOURCE FOR s TYPE File
    SET ('s.csv' AS SOURCE.FILE_PATH, ';' AS INPUT_FORMATTER.FIELD_DELIMITER);
CREATE SINK k(id UINT64 NOT NULL, v BIGINT) TYPE File
    SET ('k.json' AS "SINK".FILE_PATH, TRUE AS SINK.APPEND)
"""
STATEMENTS = """
SELECT id, -v * 2 % 7 AS v FROM s WHERE v NOT BETWEEN 1 AND 2.5 OR NOT b AND t LIKE 'a%' ESCAPE '!' INTO k;
SELECT *, CASE v WHEN 1 THEN 'a' ELSE t || 'b' END x, COALESCE(f, NULL, 1E3), c IN ('a', NULL) FROM s LIMIT 3;
SELECT CAST(t AS INT8), f::TEXT, ROUND(f, -1), SUBSTRING(t FROM 1 FOR 2), TRIM(BOTH 'x' FROM t), INT8(-5)
    FROM s;
SELECT NULLIF(v, 0), v IS NOT DISTINCT FROM id, b IS TRUE, f IS NAN, EXTRACT(YEAR FROM ts), POW(v, .5) FROM s;
SELECT start, id % 2 AS g, COUNT(DISTINCT t), SUM(v + 1) / COUNT(*) FROM s GROUP BY g, 2
    WINDOW SLIDING(ts, SIZE 1 MIN, ADVANCE BY '10 s') WATERMARK(ts, 1.5 SEC) HAVING MEDIAN(f) > 0;
SELECT *, MAX(n) FROM (SELECT start, t, AVG(v) AS n FROM s GROUP BY (t, c) WINDOW TUMBLING(t, SIZE 5 MS))
    WINDOW TUMBLING(SIZE 1 HOUR) GROUP BY t;
SELECT l.*, r.v AS w, end FROM s l FULL OUTER JOIN (SELECT * FROM s) AS r ON l.id = r.v + 1 AND l.f < r.f
    WINDOW TUMBLING(l.ts, r.ts, SIZE 1 DAY) WHERE r.b;
WITH w(a, z) AS (VALUES (1, 'x'), (-2 + 1, NULL)) SELECT a, z FROM w UNION ALL (SELECT 3 AS a, 'y' AS z);
SELECT n FROM Generator(
    'SEQUENCE UINT64 0 10 1' AS SOURCE.GENERATOR_SCHEMA, SCHEMA(n UINT64) AS SOURCE.SCHEMA,
    'ALL' AS SOURCE.STOP_GENERATOR_WHEN_SEQUENCE_FINISHES)
    INTO Print('CSV' AS SINK.OUTPUT_FORMAT) SET ('q' AS QUERY.ID);
EXPLAIN (LOGICAL, DISTRIBUTED) FORMAT TEXT SELECT id FROM MODEL_INFERENCE(m, s) INTO Void();
CREATE MODEL m ('m.onnx') INPUT (f FLOAT32) OUTPUT (g FLOAT32);
CREATE WORKER 'localhost:1' SET ('localhost:2' AS DATA, 5 AS CAPACITY);
SHOW PHYSICAL SOURCES FOR s WHERE ID = 1 FORMAT JSON;
DROP SINK WHERE NAME = 'k'
"""
UNUSUAL_TOKENS = [
    "0",
    "9" * 5000,
    "1e999",
    "1e",
    "1e-9999999999999999999",
    "٣",
    "²",
    "''",
    '""',
    "'",
    "\\",
    "\0",
    "é",
    "\ud800",
    "/*",
    "--",
    "{{",
    "#",
    "$$",
    "@",
    "?",
    "1.2.3",
    "NULL",
]

SEEDS = [
    re.findall(r"'[^']*'|\"\w+\"|\d*\.\d+|\w+|\|\||::|\S", text)
    for text in f"{DECLARATIONS};{STATEMENTS}".split(";\n")
    if text.strip()
]
WORDS = sorted({word for seed in SEEDS for word in seed})
OPERANDS = [
    "id",
    "v",
    "f",
    "t",
    "c",
    "b",
    "ts",
    "start",
    "*",
    "1",
    "- 1",
    "2.5",
    "'x'",
    "TRUE",
    "NULL",
    "COUNT ( * )",
]


def mutate_statement(rng):
    words = list(rng.choice(SEEDS))
    for _ in range(rng.choice((1, 1, 2, 3))):
        index = rng.randrange(len(words) + 1)
        operand_indices = [each for each, word in enumerate(words) if word in OPERANDS]
        match rng.randrange(8):
            case 0:
                del words[index : index + rng.choice((1, 2, 100))]
            case 1:
                words[index:index] = rng.choice(SEEDS)[rng.randrange(20) :][: rng.randint(1, 6)]
            case 2:
                words[index : index + 1] = [rng.choice(WORDS)]
            case 3:
                words[index : index + rng.randrange(2)] = [rng.choice(UNUSUAL_TOKENS)]
            # Most statements with a replaced operand still parse, and so reach the binder.
            case _ if operand_indices:
                words[rng.choice(operand_indices)] = rng.choice(OPERANDS * 3 + UNUSUAL_TOKENS)
    return " ".join(words)


def get_error_code(text, catalog):
    """Plans the queries and executes the other statements in `text`, against a copy of `catalog`.

    Returns the code of the first `NesError`, or None on success.
    """
    session = Session()
    session.catalog = catalog.copy()
    try:
        for statement in parse_script(text, SourceLocation("query")):
            if isinstance(statement, Query):
                planned = session.plan_query(statement)
                assert all(explain_query(planned, EXPLAIN_STAGES, style) for style in EXPLAIN_FORMATS)
            else:
                session.execute(statement)
    except NesError as error:
        assert error.code is not Code.UnknownException
        return error.code
    return None


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = Session()
    for statement in parse_script(DECLARATIONS, SourceLocation("declarations")):
        session.execute(statement)
    return session.catalog


def test_seed_queries_plan_without_error(catalog):
    queries = [" ".join(seed) for seed in SEEDS if seed[0] in ("SELECT", "WITH")]
    assert [query for query in queries if get_error_code(query, catalog)] == []


@pytest.mark.parametrize("seed", range(3))
def test_mutated_statements_raise_only_nes_errors(catalog, seed):
    rng, outcomes, crashes = random.Random(seed), Counter(), {}
    for _ in range(10 * settings().max_examples):
        text = mutate_statement(rng)
        try:
            outcomes[get_error_code(text, catalog)] += 1
        except Exception as crash:
            crashes[repr(crash)[:100]] = text.replace("9" * 5000, "9...")
    assert crashes == {}
    assert min(outcomes[each] for each in (None, Code.InvalidQuerySyntax, Code.CannotInferSchema)) > 20

"""Fragments of `.test` files for the tests of the systest driver."""

READINGS = """\
CREATE LOGICAL SOURCE readings(id UINT64 NOT NULL, level FLOAT64, count INT32);
CREATE PHYSICAL SOURCE FOR readings TYPE File;
ATTACH INLINE
1,100.0,0
2,2.5,
2,2.5,

"""
ALL_ROWS = "SELECT * FROM readings INTO File();\n----\n"
PASSING = "SELECT id FROM readings WHERE id = 1 INTO File();\n----\n1\n\n"
FAILING = "SELECT id FROM readings WHERE id = 1 INTO File();\n----\n7\n\n"
DIFFERENTIAL = (
    "SELECT id FROM readings INTO File();\n====\nSELECT id + 0 AS id FROM readings INTO File();\n\n"
)
EXPECTED_ERROR = "SELECT nothing FROM readings INTO File();\n----\nERROR 2003\n\n"
EXPLAIN = "EXPLAIN (LOGICAL) FORMAT TEXT SELECT id FROM readings INTO File();\n----\n"
PLAN = "== Initial Logical Plan ==\nSINK(FILE)\n  PROJECTION(fields: [ID])\n    SOURCE(READINGS)\n==END==\n\n"
UNBOUNDED = """\
SELECT * FROM Generator(
    'NONE' AS "SOURCE".STOP_GENERATOR_WHEN_SEQUENCE_FINISHES,
    'SEQUENCE UINT64 0 10 1' AS "SOURCE".GENERATOR_SCHEMA,
    SCHEMA(n UINT64) AS "SOURCE"."SCHEMA")
INTO File();
----
"""

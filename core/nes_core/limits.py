"""The documented limits. Input that exceeds one is rejected early, with an error that states the limit."""

MAX_SQL_BYTES = 1 << 20
"""The maximum length of one statement."""

MAX_SQL_DEPTH = 64
"""The maximum nesting depth of parentheses, subqueries and expressions."""

MAX_EXPRESSION_HEIGHT = 200
"""The maximum height of an expression tree, as in a + b + c. A chain of AND, OR or || counts as one level."""

MAX_QUERY_RELATIONS = 1000
"""The maximum number of SELECTs, joins and sources in one query. A WITH query counts once per reference."""

MAX_QUERY_TERMS = 500_000
"""The maximum number of columns, literals and operators in all expressions of one query."""

MAX_RECORD_BYTES = 16 << 20
"""The maximum length of one input record."""

MAX_WINDOWS_PER_ROW = 1_000_000
"""The maximum ratio of a sliding window's size to its slide."""

MAX_WINDOW_MS = 1 << 50
"""The maximum size, slide or watermark delay of a window: about 35,000 years."""

MAX_COLUMN_STRING_BYTES = (1 << 31) - 2
"""The maximum total length of the strings in one Arrow array.

Such an array is a column of a batch, or of one window of a join or a holistic aggregate.
"""

MAX_KEYS = 63
"""The maximum number of grouping keys of one aggregation, or of hash keys of one join."""

MAX_MODEL_BYTES = 48 << 20
"""The maximum size of one ONNX file."""

MAX_PLAN_BYTES = 64 << 20
"""The maximum size of the fragments that one query deploys on one worker, including models."""

MAX_CASE_VARIANTS = 1000
"""The maximum number of combinations of settings under which one case of a `.test` file runs."""

MAX_PLACEMENT_SECONDS = 5
"""The time limit of the placement's integer program, after which the best solution so far is used."""

MAX_PLAN_DEPTH = 512
"""The maximum nesting depth of the operators in one fragment, and of the calls in one of its expressions."""

MAX_RUNNING_QUERIES = 1000
"""The maximum number of queries that one worker runs concurrently."""

MAX_EXPORTED_OPERATORS = 2000
"""The maximum number of operators whose metrics one worker exports to Prometheus.

The limit does not apply to the status of a query.
"""

MAX_SOURCE_FILES = 10_000
"""The maximum number of files that one File source reads."""

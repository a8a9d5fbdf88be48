"""Generates random expressions in the SQL dialects of both Nestream and DuckDB.

Every expression evaluates without an error or rounding: integers are small, and floats are small multiples of
a power of two.
"""

import re
from dataclasses import dataclass

STRING_VALUES = (
    "",
    "a",
    "b",
    "ab",
    "Ab",
    " a ",
    "a,b",
    'say "a"',
    "two\nlines",
    "żółć",
    "a" * 8,
    "a" * 8 + "b",
    "b" * 40,
)
TYPE_BY_CATEGORY = {
    "int": "INT64",
    "unsigned": "UINT64",
    "float": "FLOAT64",
    "text": "VARSIZED",
    "bool": "BOOLEAN",
}
"""The data type of each type category.

A column may have two further categories. A "rounded" column, such as an average, is only passed through. A
"divisor" column has had its zeros filtered out, so dividing by it fails if the engine divides before it
filters.
"""

_COMPARISONS = ("=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM", "IS NOT DISTINCT FROM")
_CONDITIONAL_TEMPLATES = (
    "CASE WHEN {bool} THEN {same} ELSE {same} END",
    "CASE WHEN {bool} THEN {same} WHEN {bool} THEN {same} END",
    "COALESCE({same}, {same})",
    "NULLIF({same}, {same})",
)

# A template is one string for both dialects, or a pair of strings. "{category}" stands for an operand.
_TEMPLATES = {
    "int": (
        "{int} + {int}",
        "{int} - {int}",
        "-{int}",
        "ABS({int} + 0)",
        "{int} % NULLIF({int}, 0)",
        ("{int} / NULLIF({int}, 0)", "{int} // NULLIF({int}, 0)"),
        *(("{int} / {divisor}", "{int} // NULLIF({divisor}, 0)"),) * 4,
        "CAST({int} AS INT64) * {int} % 100",
        "CAST(CAST({int} AS VARSIZED) AS INT64)",
        "CAST({unsigned} AS INT64)",
        "CAST({bool} AS INT64)",
        "CAST(FLOOR({float}) AS INT64)",
    ),
    "unsigned": (
        "CHAR_LENGTH({text})",
        ("OCTET_LENGTH({text})", "strlen({text})"),
        "CAST({unsigned} AS UINT64) % 5",
    ),
    "float": (
        "{float} + {float}",
        "{float} - {int}",
        "{float} / 2",
        "-{float}",
        "ABS({float})",
        "CEIL({float})",
        "ROUND({float})",
        "CAST({int} AS FLOAT64)",
        ("CAST(CAST({float} AS FLOAT32) AS FLOAT64)", "{float}"),
    ),
    "text": (
        "{text} || {text}",
        "UPPER({text})",
        "LOWER({text})",
        "TRIM({text})",
        "RTRIM({text}, 'b ')",
        ("FROM_BASE64(TO_BASE64({text}))", "{text}"),
        "SUBSTRING({text}, 2)",
        "SUBSTRING({text}, 1, 2)",
        "CAST({int} AS VARSIZED)",
    ),
    "bool": (
        *(
            f"{{{category}}} {operator} {{{category}}}"
            for category in ("int", "text")
            for operator in _COMPARISONS
        ),
        *(f"{{number}} {operator} {{number}}" for operator in _COMPARISONS),
        *("{bool} AND {bool}", "{bool} OR {bool}", "NOT {bool}") * 3,
        "{bool} = {bool}",
        "{any} IS NULL",
        "{any} IS NOT NULL",
        "{number} BETWEEN {int} AND {number}",
        "{int} IN (0, 1, {int})",
        "{text} NOT IN ('a', {text})",
        "{text} LIKE 'a%'",
        "{text} LIKE {text} || '%'",
        "{text} NOT LIKE '%_b%'",
        "{text} ILIKE '%A%'",
    ),
}
_DUCKDB_TYPES = {"INT64": "BIGINT", "UINT64": "BIGINT", "FLOAT64": "DOUBLE", "VARSIZED": "VARCHAR"}
_OPERAND_PATTERN = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class SqlPair:
    """Equivalent SQL text for Nestream (`sql`) and for DuckDB (`duckdb_sql`)."""

    sql: str
    duckdb_sql: str

    @staticmethod
    def from_template(template, *arguments):
        """Returns a `SqlPair` with each `{}` in `template` replaced by the corresponding item of `arguments`.

        `template` is one string for both dialects, or a `(Nestream, DuckDB)` pair. Each argument is a
        `SqlPair` or a plain value.
        """
        sql, duckdb_sql = (template, template) if isinstance(template, str) else template
        duckdb_sql = re.sub(r"(?<= AS )\w+", lambda name: _DUCKDB_TYPES.get(name[0], name[0]), duckdb_sql)
        return SqlPair(
            sql.format(*(getattr(argument, "sql", argument) for argument in arguments)),
            duckdb_sql.format(*(getattr(argument, "duckdb_sql", argument) for argument in arguments)),
        )

    @staticmethod
    def join_all(separator, arguments):
        return SqlPair.from_template(separator.join(["{}"] * len(arguments)), *arguments)


def generate_expression(random, category, columns, depth=2):
    """Returns a random `SqlPair` expression of the type category `category`, at most `depth` calls deep.

    `columns` maps each available column name to its type category.
    """
    category = random.choice(
        {"any": list(TYPE_BY_CATEGORY), "number": ["int", "unsigned", "float"]}.get(category, [category])
    )
    names = [name for name in columns if columns[name] == category]
    if category == "divisor":
        return SqlPair.from_template(random.choice(names or ["(-2)", "(-1)"]))
    if depth > 0 and random.random() < (0.85 if category == "bool" or not names else 0.45):
        return _generate_call(random, category, columns, depth)
    return (
        SqlPair.from_template(random.choice(names))
        if names and random.random() < 0.8
        else _generate_literal(random, category)
    )


def _generate_call(random, category, columns, depth):
    template = random.choice(_CONDITIONAL_TEMPLATES if random.random() < 0.2 else _TEMPLATES[category])
    dialect_templates = (template, template) if isinstance(template, str) else template
    operands = [
        generate_expression(
            random, category if operand_category == "same" else operand_category, columns, depth - 1
        )
        for operand_category in _OPERAND_PATTERN.findall(dialect_templates[0])
    ]
    return SqlPair.from_template(
        tuple(f"({_OPERAND_PATTERN.sub('{}', text)})" for text in dialect_templates), *operands
    )


def _generate_literal(random, category):
    if random.random() < 0.05:
        return SqlPair.from_template(f"CAST(NULL AS {TYPE_BY_CATEGORY[category]})")
    match category:
        case "int":
            return SqlPair.from_template(("INT32({})", "({})::BIGINT"), random.randint(-3, 3))
        case "unsigned":
            return SqlPair.from_template(("{}", "{}::BIGINT"), random.randint(0, 4))
        case "float":
            return SqlPair.from_template(("({})", "({})::DOUBLE"), random.randint(-8, 8) / 4)
        case "text":
            return SqlPair.from_template("'{}'", random.choice(STRING_VALUES[:7]))
    return SqlPair.from_template(random.choice(["TRUE", "FALSE"]))

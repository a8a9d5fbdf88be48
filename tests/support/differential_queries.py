"""Generates random streaming queries, each with the DuckDB batch query that defines its result.

The DuckDB query repeats each row for every window that contains it, and adds the window start to its group or
join keys. Every relation has a time column `t`, so that windows can be nested.
"""

from dataclasses import dataclass
from functools import partial

from support.differential_data import COLUMNS, STREAM_NAMES
from support.differential_expressions import TYPE_BY_CATEGORY, SqlPair, generate_expression

JOIN_KINDS = ("INNER", "LEFT", "RIGHT", "FULL")

# The template, the argument's type category and the result's type category.
_AGGREGATES = (
    ("COUNT(*)", "any", "unsigned"),
    ("COUNT({})", "any", "unsigned"),
    *((("SUM({})", "SUM({})::BIGINT"), category, category) for category in ("int", "unsigned")),
    ("SUM({})", "float", "float"),
    *(
        (f"{name}({{}})", category, category)
        for name in ("MIN", "MAX")
        for category in ("int", "unsigned", "float")
    ),
    *(
        (f"{name}({{}})", "number", "rounded")
        for name in ("AVG", "STDDEV", "VARIANCE", "STDDEV_POP", "VAR_POP")
    ),
)
_HOLISTIC_AGGREGATES = (
    ("COUNT(DISTINCT {})", "any", "unsigned"),
    (("MEDIAN({})", "MEDIAN({}::DOUBLE)"), "number", "float"),
)
_COMPUTED_TIMES = (SqlPair("{} + 3", "{} + 3"), SqlPair("CASTFROMUNIXTS({})", "{}"))
"""Templates for computed timestamps: an integer expression, and an ISO 8601 string."""


@dataclass(frozen=True)
class Window:
    size: int
    slide: int
    delay: int = 0

    def format_clause(self, *times):
        size = f"{', '.join(times)}, SIZE {self.size} MS"
        window_function = (
            f"TUMBLING({size})" if self.size == self.slide else f"SLIDING({size}, ADVANCE BY {self.slide} MS)"
        )
        return f"WINDOW {window_function}" + (
            f" WATERMARK({times[0]}, {self.delay} MS)" if self.delay else ""
        )

    def format_window_assignment(self, relation, time="t"):
        """Returns DuckDB SQL that repeats each row of `relation` for every window that contains `time`.

        `time` is the row's timestamp expression. The added column `w` is the window start.
        """
        window_indices = (
            f"range(greatest(0, ({time} - {self.size}) // {self.slide}), ({time}) // {self.slide} + 1)"
        )
        return (
            f"(FROM (SELECT *, unnest({window_indices}) * {self.slide} AS w FROM {relation})"
            f" WHERE {time} >= w AND {time} < w + {self.size})"
        )

    def format_late_row_filter(self, stream):
        """Returns DuckDB SQL for the rows of `stream` that arrive before their first window closes."""
        first_index = f"greatest(0, floor((t - {self.size}) / {self.slide}) + 1)"
        first_end = f"{first_index} * {self.slide} + {self.size}"
        return f"(FROM {stream} WHERE {first_end} >= max_timestamp - {self.delay})"


@dataclass(frozen=True)
class Relation:
    from_item: SqlPair
    """The SQL of the relation in a FROM clause."""
    columns: dict[str, str]
    """The type category of each column other than `t`."""

    @property
    def query(self):
        return SqlPair.from_template("SELECT {} FROM {}", ", ".join(["t", *self.columns]), self.from_item)


class QueryGenerator:
    """Generates one random query as a `Relation`.

    In each `generate_*` method, `depth` is the remaining nesting depth, and `parent_window` is the window of
    the enclosing operator, or None if there is no such window.
    """

    def __init__(self, random, min_watermark_delay=0, drops_late_rows=False):
        self._random = random
        self._min_watermark_delay = min_watermark_delay
        self._drops_late_rows = drops_late_rows
        # The join count is limited, because each join multiplies the row count.
        self._remaining_joins = 2
        self._generate_expression = partial(generate_expression, random)

    def generate_relation(self, depth, parent_window=None):
        is_leaf = depth <= 0 or self._random.random() < 0.12
        return (self.generate_scan if is_leaf else self.generate_compound)(depth, parent_window)

    def generate_compound(self, depth, parent_window=None):
        generators = [
            self.generate_select,
            self.generate_select,
            self.generate_union,
            self.generate_aggregate,
            self.generate_aggregate,
        ]
        generators += [self.generate_join] * self._remaining_joins
        return self._random.choice(generators)(depth, parent_window)

    def generate_scan(self, depth, parent_window=None):
        stream = self._random.choice(STREAM_NAMES)
        return Relation(
            SqlPair(
                stream,
                parent_window.format_late_row_filter(stream)
                if parent_window and self._drops_late_rows
                else stream,
            ),
            COLUMNS,
        )

    def generate_select(self, depth, parent_window=None):
        source = self.generate_relation(depth - 1, parent_window)
        where, columns = self._generate_where(source.columns, 0.7)
        if self._random.random() < 0.2:
            # A limit that is never reached changes no result, but blocks many optimizer rules.
            source = Relation(
                SqlPair.from_template("(SELECT * FROM {} LIMIT 1000000000)", source.from_item), source.columns
            )
        if self._random.random() < 0.1:
            return Relation(SqlPair.from_template("(SELECT * FROM {}{})", source.from_item, where), columns)
        return self._make_relation(
            SqlPair.from_template("t"),
            self._generate_items(columns),
            SqlPair.from_template("{}{}", source.from_item, where),
        )

    def generate_union(self, depth, parent_window=None):
        categories = self._random.choices(list(TYPE_BY_CATEGORY), k=self._random.randint(1, 4))
        names, branches = self._generate_names(len(categories)), []
        for _ in range(self._random.randint(2, 3)):
            source = self.generate_relation(depth - 1, parent_window)
            where, columns = self._generate_where(source.columns, 0.3)
            items = [
                (
                    SqlPair.from_template(
                        f"CAST({{}} AS {TYPE_BY_CATEGORY[category]})",
                        self._generate_expression(category, columns, 1),
                    ),
                    category,
                )
                for category in categories
            ]
            clauses = SqlPair.from_template("{}{}", source.from_item, where)
            branches.append(self._make_relation(SqlPair.from_template("t"), items, clauses, names))
        text = SqlPair.join_all(" UNION ALL ", [branch.query for branch in branches])
        return Relation(SqlPair.from_template("({})", text), branches[0].columns)

    def generate_aggregate(self, depth, parent_window=None):
        random, window = self._random, self._generate_window()
        source = self.generate_relation(depth - 1, window)
        where, columns = self._generate_where(source.columns, 0.3)
        keys = self._generate_keys(columns)
        functions = _AGGREGATES + (_HOLISTIC_AGGREGATES * 4 if random.random() < 0.25 else ())
        calls = [
            (SqlPair.from_template(template, self._generate_expression(argument, columns, 1)), result)
            for template, argument, result in random.choices(functions, k=random.randint(0 if keys else 1, 4))
        ]
        items = keys + calls
        time = self._choose_time_template()
        group_by = SqlPair.join_all(", ", [key for key, _ in keys])
        having = SqlPair.from_template("")
        if random.random() < 0.3:
            having = SqlPair.from_template(
                " HAVING COUNT(*) > 1 OR SUM({}) < 0", self._generate_expression("int", columns, 1)
            )
        windowed = window.format_window_assignment(source.from_item.duckdb_sql, time.duckdb_sql.format("t"))
        clauses = SqlPair(
            f"{source.from_item.sql}{where.sql}{' GROUP BY ' * bool(keys)}{group_by.sql}"
            f" {window.format_clause(time.sql.format('t'))}{having.sql}",
            f"{windowed}{where.duckdb_sql}"
            f" GROUP BY w{', ' * bool(keys)}{group_by.duckdb_sql}{having.duckdb_sql}",
        )
        return self._make_relation(random.choice(_list_window_bounds(window, "w")), items, clauses)

    def generate_join(self, depth, parent_window=None, join_kind=None):
        random = self._random
        window = self._generate_window()
        join_kind = join_kind or self._random.choice(JOIN_KINDS)
        self._remaining_joins -= 1
        remaining_joins = self._remaining_joins
        left = self.generate_relation(depth - 1, window)
        is_self_join = remaining_joins == self._remaining_joins and random.random() < 0.3
        right = left if is_self_join else self.generate_relation(depth - 1, window)
        sides = [
            {f"{alias}.{name}": category for name, category in side.columns.items()}
            for alias, side in (("l", left), ("r", right))
        ]
        join_condition = self._generate_join_condition(*sides)
        where, columns = self._generate_where(sides[0] | sides[1], 0.3)
        left_time, right_time = self._choose_time_template(), self._choose_time_template()
        left_windowed = window.format_window_assignment(
            left.from_item.duckdb_sql, left_time.duckdb_sql.format("t")
        )
        right_windowed = window.format_window_assignment(
            right.from_item.duckdb_sql, right_time.duckdb_sql.format("t")
        )
        clauses = SqlPair(
            f"{left.from_item.sql} l {join_kind} JOIN {right.from_item.sql} r ON {join_condition.sql}"
            f" {window.format_clause(left_time.sql.format('l.t'), right_time.sql.format('r.t'))}{where.sql}",
            f"{left_windowed} l {join_kind} JOIN {right_windowed} r"
            f" ON l.w = r.w AND {join_condition.duckdb_sql}{where.duckdb_sql}",
        )
        # A parent window needs a timestamp that is never NULL, and is inside this window.
        non_null_times = {"INNER": ["l.t", "r.t"], "LEFT": ["l.t"], "RIGHT": ["r.t"], "FULL": []}[join_kind]
        computed_times = [
            name
            for name, template in (("l.t", left_time), ("r.t", right_time))
            if template.duckdb_sql != "{}"
        ]
        non_null_times = [name for name in non_null_times if name not in computed_times]
        time = random.choice(
            [*_list_window_bounds(window, "coalesce(l.w, r.w)"), *map(SqlPair.from_template, non_null_times)]
        )
        times = [
            (SqlPair.from_template(name), "unsigned") for name in ("l.t", "r.t") if random.random() < 0.5
        ]
        return self._make_relation(time, self._generate_items(columns) + times, clauses)

    def _choose_time_template(self):
        """Returns a template for a window's timestamp, in which `{}` stands for the column `t`."""
        # A filter stays below a computed timestamp, so the rows that it removes do not advance the watermark.
        is_computed = self._random.random() < 0.3 and not self._drops_late_rows
        return self._random.choice(_COMPUTED_TIMES) if is_computed else SqlPair("{}", "{}")

    def _generate_join_condition(self, left, right):
        random = self._random
        guards = []
        if random.random() < 0.2:
            (left_guards, left), (right_guards, right) = (
                self._generate_zero_guard(left),
                self._generate_zero_guard(right),
            )
            guards = left_guards + right_guards
        conjuncts = [self._generate_equality(left, right) for _ in range(random.choice([0, 1, 1, 1, 2]))]
        if random.random() < 0.4:
            conjuncts.append(self._generate_expression("bool", random.choice([left, right, left | right])))
        if (
            all(conjunct.sql.count("l.") + conjunct.sql.count("r.") == 0 for conjunct in conjuncts)
            or random.random() < 0.2
        ):
            conjuncts.append(SqlPair.from_template(f"l.t {random.choice(['<', '<=', '<>', '='])} r.t"))
        random.shuffle(conjuncts)
        separator = " OR " if random.random() < 0.1 and not guards else " AND "
        return SqlPair.from_template("({})", SqlPair.join_all(separator, guards + conjuncts))

    def _generate_equality(self, left, right):
        category = self._random.choice(["int", "int", "unsigned", "number", "number", "text", "text", "bool"])
        operands = [
            self._generate_expression(category, side, self._random.choice([0, 0, 1]))
            for side in (left, right)
        ]
        self._random.shuffle(operands)
        return SqlPair.from_template("{} = {}", *operands)

    def _generate_window(self):
        random = self._random
        size = random.choice([1, 2, 5, 7, 10, 12, 20])
        slide = random.choice([size, size, random.randint(-(-size // 4), size), size + random.randint(1, 9)])
        return Window(size, slide, self._min_watermark_delay + random.choice([0, 0, 1, 6, 30]))

    def _generate_where(self, columns, probability):
        """Returns a random WHERE clause with the given `probability`, and otherwise empty SQL.

        Also returns `columns`, in which a column that the clause guards against zero has the category
        "divisor".
        """
        random = self._random
        if random.random() >= probability:
            return SqlPair.from_template(""), columns
        conjuncts, columns = self._generate_zero_guard(columns) if random.random() < 0.4 else ([], columns)
        conjuncts += [
            self._generate_expression("bool", columns)
            for _ in range(random.randint(0 if conjuncts else 1, 1))
        ]
        return SqlPair.from_template(" WHERE {}", SqlPair.join_all(" AND ", conjuncts)), columns

    def _generate_zero_guard(self, columns):
        """Returns a list with a `<> 0` conjunct for one random "int" column, and the updated `columns`.

        The guarded column gets the category "divisor". The list is empty if `columns` has no "int" column.
        """
        integers = [name for name, category in columns.items() if category == "int"]
        divisor_columns = self._random.sample(integers, min(1, len(integers)))
        guards = [SqlPair.from_template(f"{name} <> 0") for name in divisor_columns]
        return guards, columns | dict.fromkeys(divisor_columns, "divisor")

    def _generate_keys(self, columns):
        random = self._random
        exact_columns = [name for name, category in columns.items() if category != "rounded"]
        names = random.sample(exact_columns, min(len(exact_columns), random.choice([0, 1, 1, 2, 3])))
        keys = [(SqlPair.from_template(name), columns[name]) for name in names]
        if random.random() < 0.2:
            # The reference to `t` prevents a constant key.
            category = random.choice(list(TYPE_BY_CATEGORY))
            template = "CASE WHEN t % 3 > 0 THEN {} END"
            keys.append(
                (SqlPair.from_template(template, self._generate_expression(category, columns, 1)), category)
            )
        return keys

    def _generate_items(self, columns):
        random = self._random
        passthrough_columns = random.sample(list(columns), random.randint(1, min(4, len(columns))))
        computed = random.choices(list(TYPE_BY_CATEGORY), k=random.randint(0, 3))
        return [(SqlPair.from_template(name), columns[name]) for name in passthrough_columns] + [
            (self._generate_expression(category, columns), category) for category in computed
        ]

    def _generate_names(self, count):
        """Returns `count` column names, which repeat across subqueries to expose name resolution bugs."""
        return [f"c{index}" for index in self._random.sample(range(count + 2), count)]

    def _make_relation(self, time, items, clauses, names=None):
        names = names or self._generate_names(len(items))
        aliased_items = [
            SqlPair.from_template("{} AS {}", item, name)
            for (item, _), name in zip(items, names, strict=True)
        ]
        # The DuckDB query renames in an outer query, because its select list can see its own aliases.
        unaliased_items = SqlPair.join_all(", ", [time, *(item for item, _ in items)])
        return Relation(
            SqlPair(
                f"(SELECT {time.sql} AS t, {SqlPair.join_all(', ', aliased_items).sql} FROM {clauses.sql})",
                f"(FROM (SELECT {unaliased_items.duckdb_sql} FROM {clauses.duckdb_sql})"
                f" AS _(t, {', '.join(names)}))",
            ),
            {name: category for (_, category), name in zip(items, names, strict=True)},
        )


def _list_window_bounds(window, start):
    return [SqlPair("start", start), SqlPair("end", f"{start} + {window.size}")]

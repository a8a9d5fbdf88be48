"""Runs random test cases on Nestream and DuckDB, and compares the results.

A failure prints both queries, the run configuration and the paths of the input files.
"""

from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st


def differential_test(fraction):
    """Returns a decorator that runs a test with `fraction` of the Hypothesis profile's `max_examples`.

    Each example is a seeded `Random`, passed as the argument `random`, so shrinking is disabled.
    """
    example_count = max(1, round(settings().max_examples * fraction))
    example_settings = settings(max_examples=example_count, phases=[Phase.generate])
    return lambda test: example_settings(given(random=st.randoms(use_true_random=True))(test))


def compute_expected_rows(dataset, relation):
    """Computes the expected result of `relation` over `dataset` in DuckDB, and returns its row count."""
    query = relation.query
    note(f"{dataset.get_declarations(['HOST'])}\n{query.sql};\nDuckDB: {query.duckdb_sql}")
    return dataset.compute_expected(
        query.duckdb_sql, [name for name, category in relation.columns.items() if category == "rounded"]
    )


def assert_matches_duckdb(dataset, relation, *configs):
    compute_expected_rows(dataset, relation)
    for config in configs:
        note(config)
        mismatches = dataset.find_mismatches(config.run_query(dataset, relation.query.sql + ";"))
        assert not mismatches, mismatches

# NebulaStream's lossy behaviours, on which its test suite relies. docs/migration.md explains each.
sql:
  integer_overflow: WRAP
  sum_type: INPUT
  string_cast: STRIP

systest:
  comparison: LENIENT

INPUT_FORMATTER:
  QUOTES: KEEP
  ON_ERROR: "NULL"

OUTPUT_FORMATTER:
  FLOAT_DECIMALS: 6
  QUOTE_STRINGS: false
  NULL_TEXT: "NULL"
  HEADER: TYPED

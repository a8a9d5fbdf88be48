"""`modeltest`, which runs unit tests of SQL models on ClickHouse or on Nestream."""

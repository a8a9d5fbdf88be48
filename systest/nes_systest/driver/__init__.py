"""The `systest` driver: discovers and parses `.test` files, runs their cases and checks the results."""

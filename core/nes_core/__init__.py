"""The value types that the coordinator and the workers share: data types, plans, settings and errors."""

"""Physical operators. Each is constructed from its plan node and an `OperatorContext`.

An operator owns no thread, socket or clock: the runtime calls it.
"""

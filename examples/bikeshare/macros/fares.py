def started_minutes(start: str, end: str) -> str:
    """Returns SQL for the minutes from `start` to `end`, both in milliseconds, rounded up."""
    return f"(({end} - {start} + 59999) / 60000)"


def fare_cents(ctx: "MacroContext", minutes: str, member: str) -> str:  # noqa: F821
    """Returns SQL for the fare of `minutes`, plus the unlock fee if `member` is false."""
    unlock, minute = ctx.variables["unlock_cents"], ctx.variables["minute_cents"]
    return f"({minutes} * {minute} + CASE WHEN {member} THEN 0 ELSE {unlock} END)"

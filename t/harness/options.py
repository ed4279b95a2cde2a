"""Task options that many tests give their workers."""

#: An interval that no test lasts for.
NEVER = 300


def both(**options):
    """Give the same options to "batch", in batches of two, and to the mixin task "single"."""
    return {"batch": {"flush_every": 2, "flush_interval": NEVER, **options}, "single": options}


def never_run(requests):
    """The body of a task that a test only sends."""

"""The decisions, with no I/O, no clock and no Celery: time is an argument."""

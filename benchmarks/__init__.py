"""Measure this package beside celery-batches 0.11 and an ordinary task, on real brokers.

Run ``python -m benchmarks`` from the root of the repository, on Linux.
"""

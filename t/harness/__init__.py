"""Real brokers and workers as local processes, for the tests and the benchmarks."""

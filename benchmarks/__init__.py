"""normcupy's benchmarks; run `python -m benchmarks --help`."""

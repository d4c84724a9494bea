"""Run `python -m benchmarks` from the repository root."""

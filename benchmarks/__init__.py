"""Benchmarks of speed, memory and accuracy. Run each from the repository root with `python -m benchmarks.NAME`."""

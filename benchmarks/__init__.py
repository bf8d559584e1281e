"""Scripted experts, reference teachers and measurements. Run modules with ``python -m benchmarks.NAME``."""

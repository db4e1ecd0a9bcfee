"""A package only so that mypy can tell tools/report.py from benchmarks/report.py."""

"""Seeded kills, stops, interrupts and joins, against a job that checks every value.

`python -m tests.chaos --help` says how to run it.
"""

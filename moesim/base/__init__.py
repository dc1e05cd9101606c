"""Errors, units, input records, and reading and writing files and tables."""

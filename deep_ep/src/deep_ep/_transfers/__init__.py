"""Transfers other than dispatch and combine: all-gathers, pipelines and Engram tables."""

"""Transfers other than dispatch and combine: messages, collectives, replicas and lookups."""

"""Ledger rows to and from readings."""

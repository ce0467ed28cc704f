"""Recompute readings with plain forward passes, and compare them with a ledger."""

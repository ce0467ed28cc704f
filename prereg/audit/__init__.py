"""The levels of `verify-ledger`. A record is untrusted input, and nothing is written."""

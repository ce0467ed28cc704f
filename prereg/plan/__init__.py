"""From prereg.yaml to a lock: read, validate, expand and hash."""

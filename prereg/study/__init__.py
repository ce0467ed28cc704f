"""The lock's schema, the record's history and the item tables."""

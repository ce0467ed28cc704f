"""From a lock and its ledgers to cells, gates and standing. Nothing here writes."""

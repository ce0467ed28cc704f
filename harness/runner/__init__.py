"""Run a task in batches, resume it, and distribute it over torchrun ranks."""

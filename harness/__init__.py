"""Turn the description of a run into model readings."""

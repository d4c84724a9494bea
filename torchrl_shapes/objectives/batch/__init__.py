"""The plan of a batch's shapes, the batch aligned to it, and the rows that a loss mask excludes."""

"""The plan of a loss for a kind of batch, its use on one batch, and the rule for padding."""

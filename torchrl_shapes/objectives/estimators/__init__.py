"""The one `forward` of GAE, the TD estimators and V-trace."""

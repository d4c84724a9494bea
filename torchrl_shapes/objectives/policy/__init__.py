"""Runs an actor, builds the distributions of its heads, and scores the stored actions."""

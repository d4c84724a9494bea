"""Runs a `forward` that is not ours: Q-learning, cloning, and whatever a user wrote.

Such code calls its networks itself, so each is replaced by a proxy that aligns its outputs.
"""

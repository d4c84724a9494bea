"""The user's networks: what is known of them, and the views that align their outputs."""

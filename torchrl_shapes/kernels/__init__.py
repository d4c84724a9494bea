from .reference import sample, score

__all__ = ["sample", "score"]

"""The kernels, with their arguments in the order of a `Case`."""

from torchrl_shapes import kernels


def score(logits, mask, action, repeat, nvec):
    return kernels.score(kernels.Operands(logits, mask, repeat, nvec), action)


def sample(logits, mask, repeat, nvec, draws):
    return kernels.sample(kernels.Operands(logits, mask, repeat, nvec), draws, (draws, logits.shape[0]))

import torch


def packed(mask, spare=True):
    """Token `i` in bit `i % 32` of word `i // 32`, by Python's integers. The spare bits are all `spare`."""
    n, words = mask.shape[-1], []
    for row in mask.reshape(-1, n).tolist():
        row += [spare] * (-n % 32)
        numbers = [sum(flag << bit for bit, flag in enumerate(row[at : at + 32])) for at in range(0, n, 32)]
        words.append([number - (number >> 31 << 32) for number in numbers])
    return torch.tensor(words, dtype=torch.int32).reshape(*mask.shape[:-1], (n + 31) // 32)

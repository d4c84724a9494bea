"""Runs a `forward` that is not ours: Q-learning, cloning, and whatever a user wrote.

Such code calls its networks itself, so each is replaced by a proxy that aligns its outputs.

To make `wrap` accept another of TorchRL's losses:

1. Read its `forward`. Note the attributes that it calls, the `tensor_keys` that it reads and writes, and
   whether it passes the batch to `_reduce_loss`, which applies the loss mask.
2. Subclass `LossKind` here, with no state, and set its `spec`. Name entries by their fields in `tensor_keys`,
   so that they follow `set_keys`. `policy` is for an actor with `get_dist`; name any other in `ensembles`.
   A critic with one number for each row goes in `value_networks`, even if it reads the action.
3. Override what is special. `q_learning.py` has further methods, ensembles under `vmap` and masked metrics.
   `qmix.py` has team-wide entries and a mean that gets no batch. `distributional.py` has a proxy of its own,
   and `cloning.py` adds an entry.
4. Register it in `wrapping.py`, test it as `test_more_losses.py` does, and list it in docs/losses.md.

Three things are easy to miss. A network gets the caller's entries, so reshape an action that a critic reads
in `prepare`. `writes` zeroes excluded rows only in the caller's batch, so zero any other result for each row
yourself. And `mask_metrics` runs only on a TensorDict.
"""

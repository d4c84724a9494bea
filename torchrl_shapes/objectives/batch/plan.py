"""All that can be decided once for a loss and a kind of batch. It holds no tensor."""

from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from tensordict import NestedKey

from ..._tensors import label
from ...errors import ShapeError
from ...shapes import Shape

# A "mask" is a loss mask, and a "turn" excludes rows from the policy's terms alone. Returns run through a
# "signal" or "flag".
Role = Literal["action", "log_prob", "mask", "turn", "scalar", "signal", "flag"]
# When a size-1 axis that no nested TensorDict declares is the axis of a lone agent.
LoneAgent = Literal["if every entry has it", "if any entry has it", "always"]
# Some entries of a TensorDict, by name and then within each. None stands for all.
KeyTree: TypeAlias = "dict[str, KeyTree] | None"


class Head(NamedTuple):
    """One stored action, and what is known of the distribution behind it."""

    key: NestedKey
    log_prob: NestedKey | None
    # "index", "one-hot", "joint" (a vector with one log-prob) or "other".
    kind: str
    mask: NestedKey | None = None
    # The number of the action's own axes, if the distribution was told it.
    event_ndim: int = 1
    # Set for the usual actor: networks, and then a masked categorical of this entry and `mask` alone.
    logits: NestedKey | None = None
    # To a user's code, an argument called `mask` may be additive, or True where an action is forbidden.
    is_mask_known: bool = True


class Entry(NamedTuple):
    """An entry that the loss reads. It must become `[*batch, *agents, *event]`.

    The loss gives the first four fields, and `lay_out` fills in the rest.
    """

    key: NestedKey
    role: Role
    event: Shape = ()
    per_agent: bool = True  # else it has one value for the whole team, and gets no agent axes
    agents: Shape = ()
    stored: Shape = ()  # its shape after the batch dims, as the user stored it
    declared: Shape = ()  # the batch dims that its nested TensorDict adds
    is_float: bool = False
    is_ready: bool = False  # it needs neither a view nor another dtype


class Plan(NamedTuple):
    """What a loss reads from a batch, in which shapes, and which steps it takes. `S` is `batch + agents`."""

    # What the loss reads, from its `LossKind`.
    heads: tuple[Head, ...]
    composite: bool  # the policy's distribution is a composite of the heads
    wanted: tuple[Entry, ...]  # besides the heads' actions and log-probs, whether or not the batch has them
    log_prob: NestedKey | list[NestedKey] | None = None  # the loss's own key for the stored log-prob
    sums_log_probs: bool = True  # over the components of an action, as under a Normal
    needs_steps: bool = True  # it computes returns, which run through excluded rows
    restarts_next: bool = False  # it runs a network on the next observations alone

    # The shapes, from `lay_out`.
    batch: Shape = ()
    agents: Shape = ()
    entries: tuple[Entry, ...] = ()
    masks: tuple[Entry, ...] = ()  # the loss masks among them
    turn: Entry | None = None
    log_probs: tuple[NestedKey, ...] = ()  # those whose sum is the stored log-prob, if the batch has them
    team_wide: tuple[NestedKey, ...] = ()  # the entries that came once for a team of several agents

    # The networks and the steps, from `make_plan`.
    keys: Mapping[str, Any] = {}  # the loss's `tensor_keys`
    networks: tuple[Any, ...] = ()  # an on-policy loss's actor and critic
    inputs: KeyTree = None  # the entries to clean for the networks
    is_row_wise: bool = True
    memories: tuple[Any, ...] = ()  # the recurrent modules, if the batch marks where they start
    finds_order: bool = True  # else they start only there
    actor: tuple[Any, ...] | None = None  # the usual actor's networks, after which no distribution is needed
    float_masks: tuple[NestedKey, ...] = ()  # the heads' stored masks, if they could all be additive
    overridden: tuple[str, ...] = ()  # TorchRL's methods that a user replaced
    finite_logits: bool = False  # the loss multiplies `probs` by `logits`, which must then not hold `-inf`
    trials: dict[Hashable, Any] | None = None  # what trying a user's distribution has shown

    def head(self, key: NestedKey) -> Head:
        for head in self.heads:
            if head.key == key:
                return head
        raise ShapeError(
            f"The policy has a head {label(key)}, but the loss scores {[head.key for head in self.heads]}.",
            fix="Use set_keys(action=...).",
        )

    def action(self, key: NestedKey) -> Entry:
        """The stored action of a head."""
        for entry in self.entries:
            if entry.role == "action" and entry.key == key:
                return entry
        raise ShapeError(
            f"The batch has no tensor {label(key)}.",
            fix="Name the stored action with set_keys(action=...), or in LossSpec.action.",
        )

    def shape(self, entry: Entry) -> Shape:
        """The whole shape of `entry` as stored."""
        return self.batch + entry.stored

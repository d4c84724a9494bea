"""What each supported loss reads and writes. Supporting one more loss is one more row."""

from typing import NamedTuple

from torchrl import objectives
from torchrl.objectives.multiagent import IPPOLoss, MAPPOLoss

from .._upstream import IQL_ENSEMBLE, SAC_ENSEMBLE


class Needs(NamedTuple):
    """One row. Entries go by their names in the loss's `tensor_keys`."""

    # Each network's attribute, what it gives ("policy", "q" `[*S, n]` or "v" `[*S, 1]`), and where.
    networks: tuple[tuple[str, str, str], ...]
    # Entries of shape `[*S, 1]`, at the root and under "next".
    columns: tuple[str, ...] = ()
    next_columns: tuple[str, ...] = ()
    # Public methods besides `forward` that take a batch.
    methods: tuple[str, ...] = ()
    # Entries that must reach the caller's batch.
    writes: tuple[str, ...] = ()
    # Entries that one of `methods` leaves in the batch for another.
    hands_on: tuple[str, ...] = ()
    # Logged metrics that are means of an entry which the loss wrote: the metric, the entry and a sign.
    per_row: tuple[tuple[str, str, int], ...] = ()
    # The loss reads the policy's `logits` and never scores the stored action.
    reads_logits: bool = False
    # The loss normalises advantages along an agent axis, so there is one even for a single agent.
    multi_agent: bool = False


_POLICY = ("actor_network", "policy", "")
STEP = {"reward": "reward", "done": "flag", "terminated": "flag"}  # with their roles
_ACTOR_CRITIC = Needs(
    (_POLICY, ("critic_network", "v", "value")),
    columns=("advantage", "value_target", "value"),
    methods=("loss_critic",),
)
_Q = Needs((("value_network", "q", "action_value"),), next_columns=tuple(STEP), writes=("priority",))

# A subclass comes before its base.
TABLE: dict[type, Needs] = {
    IPPOLoss: _ACTOR_CRITIC._replace(multi_agent=True),
    MAPPOLoss: _ACTOR_CRITIC._replace(multi_agent=True),
    objectives.ClipPPOLoss: _ACTOR_CRITIC,
    objectives.KLPENPPOLoss: _ACTOR_CRITIC,
    objectives.PPOLoss: _ACTOR_CRITIC,
    objectives.A2CLoss: _ACTOR_CRITIC,
    objectives.ReinforceLoss: _ACTOR_CRITIC,
    objectives.DQNLoss: _Q,
    objectives.DiscreteCQLLoss: _Q._replace(
        methods=("value_loss", "cql_loss"),
        hands_on=("pred_val",),
        per_row=(("td_error", "priority", 1), ("pred_value", "pred_val", 1)),
    ),
    objectives.DiscreteSACLoss: _Q._replace(
        networks=(_POLICY, (SAC_ENSEMBLE, "q", "action_value")),
        methods=("actor_loss", "qvalue_loss"),
        reads_logits=True,
    ),
    objectives.DiscreteIQLLoss: _Q._replace(
        networks=(_POLICY, (IQL_ENSEMBLE, "q", "state_action_value"), ("value_network", "v", "value")),
        methods=("actor_loss", "qvalue_loss", "value_loss"),
        per_row=(("entropy", "log_prob", -1),),
    ),
}


def needs_of(cls: type) -> Needs | None:
    return next((needs for base, needs in TABLE.items() if issubclass(cls, base)), None)

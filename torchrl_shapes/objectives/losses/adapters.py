"""The losses that `wrap` knows, each with its adapter."""

from torchrl import objectives
from torchrl.objectives import multiagent

from ... import _compat
from . import actor_critic, q_learning
from .adapter import Adapter
from .cloning import Cloning
from .distributional import DistributionalDQN
from .qmix import QMix

ADAPTERS: dict[type, Adapter] = {
    _compat.IPPOLoss: actor_critic.MultiAgentPPO(),
    _compat.MAPPOLoss: actor_critic.MultiAgentPPO(),
    multiagent.QMixerLoss: QMix(),
    objectives.A2CLoss: actor_critic.A2C(),
    _compat.BCLoss: Cloning(),
    objectives.ClipPPOLoss: actor_critic.PPO(),
    objectives.DiscreteCQLLoss: q_learning.CQL(),
    objectives.DiscreteIQLLoss: q_learning.IQL(),
    objectives.DiscreteSACLoss: q_learning.SAC(),
    objectives.DistributionalDQNLoss: DistributionalDQN(),
    objectives.DQNLoss: q_learning.DQN(),
    objectives.KLPENPPOLoss: actor_critic.KLPenaltyPPO(),
    objectives.PPOLoss: actor_critic.PPO(),
    objectives.ReinforceLoss: actor_critic.ActorCritic(),
}


def adapter_of(cls: type) -> Adapter | None:
    """The adapter of the nearest base class that has one."""
    return next((ADAPTERS[base] for base in cls.__mro__ if base in ADAPTERS), None)

"""Random programs that follow the manual. They use only public names, so any release can run them.

python -m tests.equivalence.programs FIRST_SEED COUNT FILE    # saves the outcome of each
"""

import random
import sys
import warnings
from math import inf, nan
from typing import NamedTuple

import torch
import torchrl.modules
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical
from torchrl import objectives
from torchrl.modules import GRUModule, IndependentNormal, LSTMModule, ProbabilisticActor, QValueModule
from torchrl.objectives import multiagent, value

import torchrl_shapes as shapes

PADDING, FEATURES, ACTIONS = ("collector", "mask"), 3, 4
PPOS = ["ClipPPO", "PPO", "KLPEN", "MAPPO", "subclass", "own reduction"]
ON_POLICY = [*PPOS, "A2C", "Reinforce"]
DISCRETE = ["masked", "TorchRL's", "tempered", "factory"]


class Program(NamedTuple):
    seed: int
    loss: str
    head: str
    network: str
    size: tuple[int, int]
    agents: int
    is_team: bool  # the advantage and the value come once for all agents
    excluded: str
    junk: float | None
    has_turns: bool
    layout: str
    estimator: str
    has_stray_axes: bool
    mask_dtype: torch.dtype
    logits_dtype: torch.dtype
    options: dict


def draw(seed, losses=("ClipPPO", "ClipPPO", *ON_POLICY, "DQN", "SAC", "CQL", "own")):
    rng = random.Random(seed)

    def pick(*choices):
        return rng.choice(choices)

    loss = pick(*losses)
    network = pick("MLP", "MLP", "own class", "pooling", "LSTM", "GRU")
    network = "MLP" if loss == "SAC" and network in ("LSTM", "GRU") else network
    is_recurrent, is_on_policy = network in ("LSTM", "GRU"), loss in ON_POLICY
    agents = 3 if loss == "MAPPO" else 0 if is_recurrent else pick(0, 0, 3, 1)
    network = "MLP" if agents and is_recurrent else network
    others = ["one-hot", "multi", "Gaussian"] * (is_on_policy and loss != "KLPEN")
    others += ["composite", "structured"] * (is_on_policy and loss not in ("KLPEN", "Reinforce"))
    options = {"reduction": pick("mean", "mean", "sum", "none")} if loss != "own" else {}
    if loss in PPOS:
        options["normalize_advantage"] = pick(True, True, False)
        options |= pick({}, {"clip_value": 0.3}, {"loss_critic_type": "l2"}, {"entropy_bonus": False})
    estimator = pick("stored", "GAE", "shifted GAE", "TD", "the loss's") if is_on_policy else "stored"
    return Program(
        seed,
        loss,
        pick("masked", *DISCRETE, *others) if is_on_policy or loss == "own" else "masked",
        network,
        pick((3, 3), (2, 6), (1, 5), (4, 4)),
        agents,
        agents > 1 and is_on_policy and pick(False, True),
        pick("none", "all True", "padding", "padding", "own key", *["agents", "no agent"] * (agents > 1)),
        pick(None, 0.0, nan, *[-inf, 1e30] * (network != "pooling")),
        agents > 1 and is_on_policy and pick(False, False, True),
        pick("rows", "rows", "flat", "sequences") if network != "pooling" else "rows",
        estimator,
        pick(False, True),
        pick(torch.bool, torch.bool, torch.int8, torch.float32),
        pick(*[torch.float32] * 15, torch.bfloat16) if is_on_policy else torch.float32,
        options,
    )


class Own(nn.Module):
    """A network of a class that the library does not know. It may look back along time."""

    def __init__(self, layers, pools):
        super().__init__()
        self.layers, self.pools = layers, pools

    def forward(self, x):
        return self.layers(x + x.cumsum(1) / 4 if self.pools else x)


class Cast(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        return x.to(self.dtype)


class Halved(objectives.ClipPPOLoss):
    def loss_critic(self, tensordict):
        terms, *metrics = super().loss_critic(tensordict)
        return terms / 2, *metrics

    def forward(self, tensordict):
        return super().forward(tensordict)


class Doubled(objectives.ClipPPOLoss):
    def _reduce_loss(self, *args, **kwargs):
        return 2 * super()._reduce_loss(*args, **kwargs)


class Weighted(objectives.LossModule):
    def __init__(self, policy, action, weight):
        super().__init__()
        self.policy, self.action, self.weight = policy, action, weight

    def forward(self, batch):
        log_prob = self.policy.get_dist(batch).log_prob(batch[self.action])
        return TensorDict(loss_actor=shapes.valid_mean(-log_prob * batch[self.weight].squeeze(-1), batch))


def by_hand(logits, mask):
    return Categorical(logits=logits.masked_fill(mask == 0, -1e4), validate_args=False)


def _key(program, *name):
    path = ("agents",) * bool(program.agents) + name
    return path if len(path) > 1 else path[0]


def _team_key(program, name):
    return name if program.is_team else _key(program, name)


def _network(program, source, outputs, width, *last):
    is_recurrent = source == "features"
    layers = nn.Sequential(nn.Linear(FEATURES, 5), nn.Tanh(), nn.Linear(5, width), *last)
    if program.network in ("own class", "pooling") and not is_recurrent:
        layers = Own(layers, program.network == "pooling")
    return TensorDictModule(layers, [source], outputs)


def _trunk(program):
    if program.network not in ("LSTM", "GRU"):
        return [], _key(program, "observation")
    cls = LSTMModule if program.network == "LSTM" else GRUModule
    sizes = {"input_size": FEATURES, "hidden_size": FEATURES, "python_based": True}
    return [cls(**sizes, in_key="observation", out_key="features")], "features"


def _actor(program):
    (trunk, source), head = _trunk(program), program.head
    mask, out_keys, options = _key(program, "action_mask"), [_key(program, "action")], {}
    if head == "Gaussian":
        keys = {name: _key(program, name) for name in ("loc", "scale")}
        nets, cls = (
            [_network(program, source, [*keys.values()], 4, NormalParamExtractor())],
            IndependentNormal,
        )
    elif head in ("composite", "structured"):
        nets = [_network(program, source, [_key(program, "params", x, "logits")], ACTIONS) for x in "ab"]
        nets += [TensorDictModule(nn.Identity(), [mask], [_key(program, "params", x, "mask")]) for x in "ab"]
        keys, out_keys = [_key(program, "params")], [_key(program, x) for x in "ab"]
        cls = CompositeDistribution if head == "composite" else shapes.MaskedComposite
        options = {
            "distribution_map": dict.fromkeys("ab", shapes.MaskedCategorical),
            "name_map": dict(zip("ab", out_keys, strict=True)),
        }
        options |= {"when": {"b": {"a": [0, 1]}}} if head == "structured" else {}
    else:
        keys = {"logits": _key(program, "logits"), "mask": mask}
        last = [] if program.logits_dtype == torch.float32 else [Cast(program.logits_dtype)]
        nets = [_network(program, source, [keys["logits"]], ACTIONS, *last)]
        cls, options = {
            "masked": (shapes.MaskedCategorical, {}),
            "TorchRL's": (torchrl.modules.MaskedCategorical, {}),
            "tempered": (shapes.MaskedCategorical, {"temperature": 0.7}),
            "factory": (by_hand, {}),
            "one-hot": (shapes.MaskedOneHotCategorical, {}),
            "multi": (shapes.MaskedMultiCategorical, {"nvec": [2, 2]}),
        }[head]
    return ProbabilisticActor(
        TensorDictSequential(*trunk, *nets),
        keys,
        out_keys,
        distribution_class=cls,
        distribution_kwargs=options,
        return_log_prob=True,
    )


def _loss(program):
    name, options, action = program.loss, program.options, _key(program, "action")
    if name == "own":
        weight = _key(program, "advantage")
        spec = shapes.LossSpec(policy="policy", action=action, scalars=[weight])
        return shapes.wrap(Weighted(_actor(program), action, weight), spec)
    keys = {name: _team_key(program, name) for name in ("reward", "done", "terminated")}
    if name in ON_POLICY:
        keys |= {x: _team_key(program, x) for x in ("advantage", "value_target")}
        keys["value"] = _team_key(program, "state_value")
        critic = _network(program, _team_key(program, "observation"), [keys["value"]], 1)
        cls = {"subclass": Halved, "own reduction": Doubled, "KLPEN": objectives.KLPENPPOLoss}.get(name)
        cls = cls or getattr(multiagent if name == "MAPPO" else objectives, f"{name}Loss")
        loss = cls(actor := _actor(program), critic, **options)
        stored = (actor.dist_sample_keys, actor.log_prob_keys)
        actions, log_probs = (x if len(x) > 1 else x[0] for x in stored)
        keys |= {"action": actions, "sample_log_prob": log_probs}
    else:
        (trunk, source), values = _trunk(program), _key(program, "action_value")
        q, options = _network(program, source, [values], ACTIONS), options | {"action_space": "categorical"}
        keys |= {"action": action, "action_value": values}
        if name == "SAC":
            extra = {"num_actions": ACTIONS, "scalar_output_mode": "exclude"}
            loss = objectives.DiscreteSACLoss(_actor(program), q, **extra, **options)
        else:
            outputs = [action, values, keys.setdefault("value", _key(program, "chosen_action_value"))]
            pick = QValueModule("categorical", values, _key(program, "action_mask"), outputs)
            cls = objectives.DQNLoss if name == "DQN" else objectives.DiscreteCQLLoss
            loss = cls(TensorDictSequential(*trunk, q, pick), **options)
        objectives.SoftUpdate(loss, eps=0.9)
    loss.set_keys(**keys)
    return shapes.wrap(loss, turn_key="on_turn" if program.has_turns else None)


def _collected(program):
    """A batch `[envs, time]` as a collector lays it out, with episodes that end inside it."""
    (envs, steps), key = program.size, lambda *name: _key(program, *name)
    size, rows = program.size, (*program.size, *[program.agents] * bool(program.agents))
    done = torch.rand(*size, 1) < 0.2
    is_init = torch.cat([torch.zeros_like(done[:, :1]), done[:, :-1]], 1)
    time = torch.arange(steps).view(1, -1, 1)
    count = time - torch.where(is_init, time, -torch.randint(1, 9, (envs, 1, 1))).cummax(1).values
    batch = TensorDict({"is_init": is_init, "step_count": count, ("next", "step_count"): count + 1}, size)
    batch["collector", "traj_ids"] = is_init[..., 0].cumsum(1) * envs + torch.arange(envs).unsqueeze(1)
    groups = [((), size)] + [(("agents",), rows)] * bool(program.agents)
    for group, shape in groups:
        if group:
            batch["agents"], batch["next", "agents"] = TensorDict({}, rows), TensorDict({}, rows)
        seen, ended = (
            torch.randn(envs, steps + 1, *shape[2:], FEATURES),
            done.view(*size, *[1] * (len(shape) - 1)),
        )
        batch[(*group, "observation")] = seen[:, :-1].clone()
        batch[("next", *group, "observation")] = torch.where(ended, -seen[:, 1:], seen[:, 1:])
        batch[("next", *group, "reward")] = torch.randn(*shape, 1)
        for name in "done", "terminated":
            batch[("next", *group, name)] = ended.expand(*shape, 1).clone()
        for name in "advantage", "value_target", "state_value":
            batch[(*group, name)] = torch.randn(*shape, 1)
    names = {"LSTM": ["recurrent_state_h", "recurrent_state_c"], "GRU": ["recurrent_state"]}
    for name in names.get(program.network, ()):
        batch[name], batch["next", name] = torch.randn(2, *size, 1, FEATURES)

    masks = torch.rand(envs, steps + 1, *rows[2:], ACTIONS) < 0.6
    masks[..., ::2] |= ~masks[..., 1::2]  # each pair has a legal action
    for name, mask in (key("action_mask"), masks[:, :-1]), (("next", key("action_mask")), masks[:, 1:]):
        batch[name] = mask.to(program.mask_dtype, copy=True)
    scores = torch.rand(2, *rows, ACTIONS) + masks[:, :-1]
    actions = {
        "one-hot": {"action": nn.functional.one_hot(scores[0].argmax(-1), ACTIONS)},
        "multi": {"action": scores[0].unflatten(-1, (2, 2)).argmax(-1)},
        "Gaussian": {"action": torch.randn(*rows, 2)},
        "composite": (pair := dict(zip("ab", scores.argmax(-1), strict=True))),
        "structured": pair,
    }.get(program.head, {"action": scores[0].argmax(-1)})
    for name, action in actions.items():
        batch[key(name)], batch[key(f"{name}_log_prob")] = action, -0.5 - torch.rand(rows)
    batch[key("logits")] = torch.randn(*rows, ACTIONS)
    if program.has_turns:
        batch[key("on_turn")] = torch.rand(rows) < 0.6
    return batch.refine_names(None, "time")


def _exclude(program, batch, loss):
    (envs, steps), kind = program.size, program.excluded
    valid = torch.arange(steps) < torch.randint(2, steps + 1, (envs, 1))
    if kind in ("all True", "padding"):
        batch[PADDING] = valid = valid | (kind == "all True")
    elif kind != "none":
        valid = valid if kind == "own key" else (torch.rand(envs, steps, 3) < 0.7) | (kind == "no agent")
        if kind == "agents" and program.estimator == "the loss's":  # which refuses a gap in an episode
            valid[..., 0] |= ~valid.any(-1)
        loss.loss_mask_key, batch["counts"] = "counts", valid
    # An estimator that runs before the loss does not know the loss's own key.
    if program.junk is None or kind == "none" or (kind != "padding" and program.estimator != "stored"):
        return
    for key, x in (batch["agents"] if valid.ndim == 3 else batch).items(True, True):
        if x.is_floating_point() and "action_mask" not in key:
            x[~valid] = program.junk


def _estimate(program, batch, loss):
    keys, options = loss.tensor_keys, {"gamma": 0.9, "lmbda": 0.8, "value_network": loss.critic_network}
    if program.estimator == "the loss's":
        loss.make_value_estimator(objectives.ValueEstimators.GAE, gamma=0.9, lmbda=0.8)
        return batch.exclude(keys.advantage, keys.value_target)
    if program.estimator == "TD":
        estimator = value.TDLambdaEstimator(**options)
    else:
        estimator = value.GAE(**options, shifted=program.estimator == "shifted GAE")
    names = "advantage", "value_target", "value", "reward", "done", "terminated"
    estimator.set_keys(**{name: getattr(keys, name) for name in names})
    return shapes.wrap(estimator)(batch)


def build(program):
    """The wrapped loss, and its batch."""
    torch.manual_seed(program.seed)
    loss, batch = _loss(program), _collected(program)
    _exclude(program, batch, loss)
    if program.estimator != "stored":
        batch = _estimate(program, batch, loss)
    if program.layout != "rows":
        batch = batch.reshape(-1) if program.layout == "flat" else shapes.to_sequences(batch, 3)
    if program.has_stray_axes and program.head not in ("composite", "structured"):
        mask = _key(program, "action_mask")
        for key in mask, ("next", mask), _key(program, "action_log_prob"):
            batch[key] = batch[key].unsqueeze(batch.ndim + bool(program.agents))
    return loss, batch


def numbers(loss, batch, call=None):
    """The outputs of one step, with the gradients and buffers that it leaves."""
    out = (loss if call is None else call)(batch.copy())
    total = sum(x.sum() for key, x in out.items() if key.startswith("loss"))
    learned = {name: x for name, x in loss.named_parameters() if x.requires_grad}
    gradients = torch.autograd.grad(total, [*learned.values()], materialize_grads=True)
    found = {**out.detach().flatten_keys(), **dict(zip(learned, gradients, strict=True))}
    found |= {name: x for name, x in loss.named_buffers() if name == "beta"}
    return {name: x.detach().cpu() for name, x in found.items()}


def outcome(program):
    """Its `numbers`, or the name of its error."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return numbers(*build(program))
        except Exception as error:
            return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    seeds = range(first := int(sys.argv[1]), first + int(sys.argv[2]))
    torch.save((shapes.__file__, {seed: outcome(draw(seed)) for seed in seeds}), sys.argv[3])

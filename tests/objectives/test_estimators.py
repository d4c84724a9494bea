"""Wrapped value estimators, against literal float64 loops over each fragment."""

import pickle
from math import nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.modules import GRUModule, LSTMModule, MaskedCategorical, ProbabilisticActor
from torchrl.objectives import A2CLoss, ValueEstimators
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace

from torchrl_shapes import ShapeError, wrap
from torchrl_shapes._versions import MultiAgentGAE, exists

from .. import oracle
from ..strategies import legal_rows, restrided, seeds
from ..versions import since
from .cases import Case, assert_same, results

GAMMA, LAMBDA, RHO, C = 0.9, 0.8, 1.2, 0.9
LAMBDAS = {
    GAE: LAMBDA,
    MultiAgentGAE: LAMBDA,
    TD0Estimator: 0.0,
    TD1Estimator: 1.0,
    TDLambdaEstimator: LAMBDA,
}
LAMBDAS = {cls: x for cls, x in LAMBDAS.items() if exists(cls)}
every_estimator = pytest.mark.parametrize("cls", [*LAMBDAS, VTrace])
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def rollout(envs=4, time=22, agents=(), ending=0.15):
    """`[envs, time]`, with terminations and truncations."""
    rows = (envs, time, *agents)
    done = torch.rand(envs, time) < ending
    first = torch.cat([torch.ones(envs, 1, dtype=torch.bool), done[:, :-1]], 1)
    ids, clock = first.flatten().cumsum(0).reshape(envs, time), torch.arange(time)
    flags = {"done": done, "terminated": done & (torch.rand(envs, time) < 0.5)}
    seen, after = torch.randn(*rows, 3), torch.randn(*rows, 3)
    after[:, :-1][~done[:, :-1]] = seen[:, 1:][~done[:, :-1]]
    mask, action = legal_rows(rows, [4])
    entries = {
        "observation": seen,
        "action": action[..., 0],
        "action_mask": mask,
        "action_log_prob": -torch.rand(rows),
        "step_count": (clock - (clock * first).cummax(1).values).unsqueeze(-1),
        "collector": {"traj_ids": ids},
        "next": {"observation": after, "reward": torch.randn(*rows, 1)}
        | {key: x.reshape(envs, time, *[1] * len(agents), 1).expand(*rows, 1) for key, x in flags.items()},
    }
    return TensorDict(entries, [envs, time])


def networks(squeeze=False):
    torch.manual_seed(1)
    critic = TensorDictSequential(TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_value"]))
    if squeeze:
        critic.append(TensorDictModule(lambda value: value[..., 0], ["state_value"], ["state_value"]))
    net = TensorDictModule(nn.Linear(3, 4), ["observation"], ["logits"])
    return ProbabilisticActor(
        net, {"logits": "logits", "mask": "action_mask"}, distribution_class=MaskedCategorical
    ), critic


def make(cls, squeeze=False, **kwargs):
    actor, critic = networks(squeeze)
    if issubclass(cls, VTrace):
        kwargs |= {"actor_network": actor, "rho_thresh": RHO, "c_thresh": C}
    elif cls not in (TD0Estimator, TD1Estimator):
        kwargs["lmbda"] = LAMBDA
    return cls(**{"gamma": GAMMA, "value_network": critic} | kwargs)


@torch.no_grad()
def by_definition(cls, batch, values=None):
    """The advantage and target `[envs, time, ..., 1]`, by the V-trace paper's sum of products."""
    actor, critic = networks()
    values = values or [critic(data.copy())["state_value"] for data in (batch, batch["next"])]
    value, after, reward = (x.double() for x in (*values, batch["next", "reward"]))
    after = after * ~batch["next", "terminated"]
    if cls is VTrace:
        log_pi = oracle.log_prob(actor[0](batch.copy())["logits"], batch["action_mask"], batch["action"])
        ratio = (log_pi - batch["action_log_prob"]).exp().unsqueeze(-1)
        rho, c = ratio.clamp_max(RHO), ratio.clamp_max(C)
    else:
        rho, c = torch.ones_like(value), torch.full_like(value, LAMBDAS[cls])
    target, advantage, (envs, time) = value.clone(), torch.zeros_like(value), batch.shape
    for env in range(envs):
        ends = [bool(batch["next", "done"][env, t].all()) or t == time - 1 for t in range(time)]
        for s in reversed(range(time)):
            for t in range(s, ends.index(True, s) + 1):
                delta = rho[env, t] * (reward[env, t] + GAMMA * after[env, t] - value[env, t])
                target[env, s] += GAMMA ** (t - s) * c[env, s:t].prod(0) * delta
            later = after[env, s] if ends[s] else target[env, s + 1]
            advantage[env, s] = rho[env, s] * (reward[env, s] + GAMMA * later - value[env, s])
    return TensorDict(
        advantage=advantage if cls is VTrace else target - value, value_target=target, batch_size=batch.shape
    ).float()


def assert_estimates(found, expected):
    for key in ("advantage", "value_target"):
        assert_close(found[key], expected[key], **CLOSE)


LAYOUTS = {
    "as collected": lambda x: x,
    "flat": lambda x: x.reshape(-1),
    "time-major": lambda x: x.transpose(0, 1).contiguous(),
    "named": lambda x: x.transpose(0, 1).refine_names("time", None),
    "interleaved": lambda x: x.transpose(0, 1).reshape(-1),
    "stray axis": lambda x: x.unsqueeze(1),
}


@every_estimator
@settings(max_examples=settings().max_examples // 2)
@given(st.data(), seeds, st.sampled_from(list(LAYOUTS)), st.booleans(), st.booleans())
def test_any_layout_gives_the_definitions_numbers(cls, data, seed, layout, shifted, squeeze):
    torch.manual_seed(seed)
    agents = (2,) * (cls is MultiAgentGAE or data.draw(st.booleans()))
    clean = rollout(*data.draw(st.sampled_from([(4, 22), (3, 3), (1, 5), (5, 1), (2, 7)])), agents)
    batch = clean.copy()
    for key in ("action", "action_log_prob", ("next", "reward"), ("next", "done"), ("next", "terminated")):
        batch[key] = batch[key].reshape(batch.shape + data.draw(restrided(agents)))
    batch = LAYOUTS[layout](batch)
    before, names = batch.clone(), batch.names
    assert wrap(make(cls, squeeze, shifted=shifted))(batch) is batch
    expected = LAYOUTS[layout](by_definition(cls, clean))
    assert_estimates(
        batch.select(*expected.keys()).apply(lambda x, y: x.reshape(y.shape), expected), expected
    )
    assert_close(batch.select(*before.keys(True, True)).to_dict(), before.to_dict(), atol=0, rtol=0)
    assert batch.names == names


@pytest.mark.parametrize("cls", LAMBDAS)
def test_a_clean_batch_gets_torchrls_entries(cls):
    batch = rollout(agents=(2,) * (cls is MultiAgentGAE))
    kwargs = {"average_gae": True} if issubclass(cls, GAE) else {}
    assert_close(
        wrap(make(cls, **kwargs))(batch.clone()).to_dict(), make(cls, **kwargs)(batch.clone()).to_dict()
    )
    assert_close(
        wrap(make(cls)).value_estimate(batch.reshape(-1)),
        make(cls).value_estimate(batch).flatten(0, 1),
        **CLOSE,
    )


@every_estimator
@pytest.mark.parametrize("shifted", [False, True])
def test_padding_is_skipped(cls, shifted):
    clean = rollout(3, 6, (2,))
    junk = clean.apply(lambda x: torch.full_like(x, nan if x.is_floating_point() else 1))
    batch = torch.cat([clean, junk], 1).set(("collector", "mask"), (torch.arange(12) < 6).expand(3, 12))
    kwargs = {
        "average_gae" if issubclass(cls, GAE) else "average_adv" if cls is VTrace else "average_rewards": True
    }
    estimator = wrap(make(cls, shifted=shifted, **kwargs))
    assert_estimates(estimator(batch)[:, :6], estimator(clean))
    assert not batch["advantage"][:, 6:].any()
    batch["collector", "mask"] = torch.zeros(3, 12, dtype=torch.bool)
    assert not estimator(batch)["value_target"].any()


@every_estimator
def test_stored_values_and_team_wide_signals(cls):
    batch = rollout(agents=(3,))
    batch["next", "reward"] = batch["next", "reward"][:, :, :1].expand(4, 22, 3, 1)
    expected = by_definition(cls, batch)
    with torch.no_grad():
        networks()[1](batch), networks()[1](batch["next"])
    batch["next"].update({key: batch["next", key][:, :, 0] for key in ("reward", "done", "terminated")})
    assert_estimates(wrap(make(cls, value_network=None))(batch.reshape(-1)), expected.reshape(-1))


@since(0, 13, why="num_chunks")
@pytest.mark.parametrize("layout", ["as collected", "interleaved"])
def test_a_shifted_and_chunked_critic_with_flags_in_the_agents_group(layout):
    clean, names = rollout(agents=(2,)), ("reward", "done", "terminated")
    batch = clean.select("collector", "step_count")
    batch["agents"] = TensorDict(clean.select("observation").to_dict(), [4, 22, 2])
    batch["next", "agents"] = TensorDict(clean["next"].to_dict(), [4, 22, 2])
    critic = TensorDictModule(networks()[1][0].module, [("agents", "observation")], [("agents", "value")])
    chunks = {"num_chunks": 2, "value_chunk_dim": 1}
    estimator = wrap(make(GAE, value_network=critic, shifted=True, **chunks))
    estimator.set_keys(**{name: ("agents", name) for name in ("value", *names)})
    assert_estimates(estimator(LAYOUTS[layout](batch)), LAYOUTS[layout](by_definition(GAE, clean)))


@pytest.mark.parametrize("cls", [TD1Estimator, TDLambdaEstimator])
def test_a_critic_without_a_value_axis(cls):
    assert wrap(make(cls, squeeze=True))(rollout(1, 6)[0])["advantage"].shape == (6, 1)


@pytest.mark.parametrize("option", ["auto_reset_env", "steps_to_next_obs"])
def test_gae_options_on_flat_data(option):
    batch, kwargs = rollout(), {"auto_reset_env": option == "auto_reset_env"}
    batch["next", "truncated"] = batch["next", "done"] & ~batch["next", "terminated"]
    if option == "steps_to_next_obs":
        batch[option] = torch.randint(1, 4, (4, 22))
    assert_estimates(wrap(make(GAE, **kwargs))(batch.reshape(-1)), make(GAE, **kwargs)(batch).reshape(-1))


def test_time_dim_and_its_conflicts():
    batch = rollout()
    bare = batch.exclude("collector", "step_count").transpose(0, 1)
    assert_estimates(wrap(make(GAE))(bare, time_dim=0), by_definition(GAE, batch).transpose(0, 1))
    with pytest.raises(ShapeError, match="Few steps have their successor along axis 0"):
        wrap(make(GAE, time_dim=0))(batch)
    shuffled = batch.reshape(-1)[torch.randperm(88)]
    with pytest.raises(ShapeError, match="shuffled"):
        wrap(make(GAE))(shuffled)
    assert wrap(make(TD0Estimator))(shuffled)["advantage"].shape == (88, 1)


@since(0, 14, why="V-trace")
def test_vtrace_refuses_a_forbidden_action_and_a_missing_log_prob():
    batch = rollout()
    with pytest.raises(ShapeError, match="return_log_prob=True"):
        wrap(make(VTrace))(batch.exclude("action_log_prob"))
    with pytest.raises(ShapeError, match="has no tensor action"):
        wrap(make(VTrace))(batch.exclude("action"))
    batch["action_mask"][1, 2] = torch.arange(4) != batch["action"][1, 2]
    with pytest.raises(ShapeError, match=r"forbidden.*\(1, 2\)"):
        wrap(make(VTrace))(batch)


@since(0, 14, why="group_key")
def test_vtrace_normalises_within_groups():
    batch = rollout().set("task", torch.arange(4).reshape(4, 1, 1).expand(4, 22, 1) % 2)
    found, raw = (
        wrap(make(VTrace, average_adv=True, group_key="task"))(batch),
        by_definition(VTrace, batch)["advantage"],
    )
    assert_close(found["advantage"][::2], (raw[::2] - raw[::2].mean()) / raw[::2].std(), **CLOSE)


class MyGAE(GAE):
    def forward(self, steps, **kwargs):
        return super().forward(steps, **kwargs)


@pytest.mark.parametrize("cls", [GAE, MyGAE, TD0Estimator])
def test_one_step_with_no_batch_dims(cls):
    batch = rollout(1, 1)
    assert_estimates(wrap(make(cls))(batch[0, 0]), by_definition(GAE, batch)[0, 0])


def test_a_shifted_value_estimate_of_one_step():
    batch = rollout(1, 1)
    found = wrap(make(GAE, shifted=True)).value_estimate(batch[0, 0])
    assert_close(found, by_definition(GAE, batch)[0, 0]["value_target"], **CLOSE)


def test_a_subclass_takes_tensors_by_name():
    batch, gae = rollout(1, 6), wrap(make(MyGAE))
    given = {key if isinstance(key, str) else "_".join(key): batch[0][key] for key in gae.in_keys}
    assert_close(gae(**given)[0], by_definition(GAE, batch)[0]["advantage"], **CLOSE)


def test_is_init_may_be_a_float():
    batch = rollout()
    batch["is_init"], batch["next", "is_init"] = batch["step_count"] == 0, torch.zeros(4, 22, 1).bool()
    reads = TensorDictModule(
        lambda x, is_init: x[..., :1] + is_init, ["observation", "is_init"], ["state_value"]
    )
    gae, floats = wrap(make(GAE, value_network=reads)), batch.clone()
    floats["is_init"], floats["next", "is_init"] = batch["is_init"].float(), batch["next", "is_init"].float()
    assert_estimates(gae(floats), gae(batch))


@since(0, 13, why="MultiAgentGAE")
@pytest.mark.parametrize(("lmbda", "name"), [(0.0, None), (0.0, "time"), (LAMBDA, "time")])
def test_the_last_batch_dim_may_count_agents(lmbda, name):
    batch = rollout(3, 5, (2,))
    wide = batch.exclude("step_count", "collector").clone()
    wide["next"].batch_size = wide.batch_size = [3, 5, 2]
    gae = wrap(MultiAgentGAE(gamma=GAMMA, lmbda=lmbda, value_network=networks()[1], average_gae=True))
    if lmbda or name:
        assert_estimates(gae(wide.refine_names(None, name, None)), gae(batch))
    else:  # it looks like `[envs, time]` with no axis of agents
        with pytest.raises(ShapeError, match=r'(?s)may be time or the agents.*"time"'):
            gae(wide)


@since(0, 13, why="MultiAgentGAE")
@pytest.mark.parametrize("lmbda", [0.0, LAMBDA])
@pytest.mark.parametrize("layout", ["as collected", "time-major", "named"])
def test_a_lone_agent_keeps_the_axis_that_it_was_stored_with(layout, lmbda):
    batch, options = rollout(3, 5, (1,)), {"gamma": GAMMA, "lmbda": lmbda, "vectorized": False}
    plain, ours = (MultiAgentGAE(value_network=networks()[1], average_gae=True, **options) for _ in range(2))
    assert_estimates(wrap(ours)(LAYOUTS[layout](batch.clone())), LAYOUTS[layout](plain(batch)))


class MyVTrace(VTrace):
    def forward(self, tensordict, **kwargs):
        return super().forward(tensordict, **kwargs).set("twice", 2 * tensordict["advantage"])


def test_a_pickled_subclass_of_vtrace():
    batch = rollout()
    found = pickle.loads(pickle.dumps(wrap(make(MyVTrace))))(batch.transpose(0, 1))
    assert_close(found["twice"].transpose(0, 1), 2 * by_definition(VTrace, batch)["advantage"], **CLOSE)


@pytest.mark.parametrize(("kind", "cls"), [(ValueEstimators.GAE, GAE), (ValueEstimators.VTrace, VTrace)])
@pytest.mark.parametrize("functional", [True, False])
def test_a_wrapped_loss_wraps_its_own_estimator(kind, cls, functional):
    batch, loss = rollout(), wrap(A2CLoss(*networks(), functional=functional))
    loss.make_value_estimator(
        kind, gamma=GAMMA, **({"lmbda": LAMBDA} if cls is GAE else {"rho_thresh": RHO, "c_thresh": C})
    )
    found = loss(LAYOUTS["interleaved"](batch))
    assert_close(
        found.to_dict(), A2CLoss(*networks())(batch.update(by_definition(cls, batch))).to_dict(), **CLOSE
    )


@pytest.mark.parametrize("name", ["DQN", "IQL", "SAC", "CQL"])
def test_value_losses_with_a_multi_step_target(name):
    case, batch = Case(name, (4, 22)), rollout()
    batch["next", "action_mask"] = legal_rows((4, 22), [4])[0]
    losses = wrap(Case(name, (88,)).loss()), case.reference()
    for loss in losses:
        loss.make_value_estimator(ValueEstimators.TDLambda)
    found, expected = results(losses[0], batch.reshape(-1)), results(losses[1], batch)
    assert_same(
        *(
            {key: x for key, x in side.items() if key not in ("priority", "td_error")}
            for side in (found, expected)
        )
    )


@pytest.mark.parametrize("module", [LSTMModule, GRUModule])
@pytest.mark.parametrize("layout", ["as collected", "flat", "time-major", "interleaved"])
def test_gae_with_a_recurrent_critic(module, layout):
    batch, memory = (
        rollout(3, 9, ending=0.3),
        module(input_size=3, hidden_size=5, in_key="observation", out_key="features"),
    )
    critic = TensorDictSequential(memory, TensorDictModule(nn.Linear(5, 1), ["features"], ["state_value"]))
    # Step by step, as a collector does. Each environment starts in mid-episode.
    batch["is_init"] = (batch["step_count"] == 0) & (torch.arange(9) > 0).unsqueeze(-1)
    batch["next", "is_init"] = torch.zeros(3, 9, 1, dtype=torch.bool)
    state, steps = {key: torch.randn(3, 1, 5) for key in memory.in_keys[1:-1]}, []
    with torch.no_grad():
        for step in batch.exclude("step_count").unbind(1):
            step.update({key: x * ~step["is_init"].unsqueeze(-1) for key, x in state.items()})
            state = {key: critic(step)["next", key] for key in state}
            step["next", "state_value"] = critic(step["next"].copy())["state_value"]
            steps.append(step)
    batch = torch.stack(steps, 1)
    expected = by_definition(GAE, batch, [batch.pop("state_value"), batch.pop(("next", "state_value"))])
    batch, expected = LAYOUTS[layout](batch), LAYOUTS[layout](expected)
    found = wrap(make(TDLambdaEstimator, value_network=critic)).value_estimate(batch.clone())
    assert_close(found, expected["value_target"], **CLOSE)
    assert_estimates(wrap(make(GAE, value_network=critic))(batch), expected)


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_one_custom_key_for_done_and_terminated(rate):
    """Returns that ignore episode ends, and returns that also stop at each lost life."""
    batch = rollout()
    batch["next", "life"] = (torch.rand(4, 22, 1) < rate) | (batch["next", "done"] & (rate > 0))
    estimators = wrap(make(GAE)), make(GAE)
    for estimator in estimators:
        estimator.set_keys(done="life", terminated="life")
    assert_close(*(estimator(batch.clone()).to_dict() for estimator in estimators))


@pytest.mark.parametrize(("gamma", "lmbda"), [(0.9, 0.0), (1.0, 1.0), (0.0, 0.5)])
def test_gae_at_the_ends_of_its_range(gamma, lmbda):
    batch, kwargs = rollout(), {"gamma": gamma, "lmbda": lmbda, "value_network": networks()[1]}
    found = wrap(GAE(**kwargs))(LAYOUTS["interleaved"](batch))
    assert_estimates(found, LAYOUTS["interleaved"](GAE(**kwargs)(batch)))

"""Our estimators against TorchRL's, on batches where TorchRL is right, with every option."""

import inspect

import pytest
import torch
from hypothesis import given, note, reject
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.objectives.value import GAE, TD1Estimator, TDLambdaEstimator, ValueEstimatorBase

from torchrl_shapes import ShapeError, use_backend, wrap
from torchrl_shapes._versions import VERSION, MultiAgentGAE

from ..strategies import seeds
from ..versions import since
from .test_estimators import CLOSE, LAMBDAS, LAYOUTS, assert_estimates, by_definition, make, rollout

BOTH = [False, True]
OPTIONS = {
    "agent_dim": [-2, 2],
    "auto_reset_env": BOTH,
    "average_gae": BOTH,
    "average_rewards": BOTH if VERSION >= (0, 14) else [False],  # before, TorchRL may skip it
    "deactivate_vmap": BOTH,
    "device": [None, "cpu"],
    "differentiable": BOTH,
    "gamma": [0.9, 1.0],
    "group_key": [None, "task"],
    "lmbda": [0.8, 1.0],
    "num_chunks": [None, 2],
    "shifted": BOTH if VERSION >= (0, 13) else [False],  # before, TorchRL joins all rows into one
    "shifted_budget": [9],  # so that TorchRL drops no step
    "skip_existing": [None, False, True],
    "time_dim": [None, 1, -1],
    "value_chunk_dim": [0, -1],
    "value_chunk_size": [None, 3],
    "vectorized": BOTH,
}
NOT_DRAWN = {"value_network", "num_chunk", "advantage_key", "value_target_key", "value_key"}


def arguments(cls):
    bases = [cls, GAE] if cls is MultiAgentGAE else [cls]
    return {name for base in bases for name in inspect.signature(base).parameters} - {"kwargs"}


@pytest.mark.parametrize("cls", LAMBDAS)
def test_every_constructor_argument_is_drawn(cls):
    assert arguments(cls) - NOT_DRAWN <= set(OPTIONS)


class Mixing(nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(1)


def estimates(estimator, batch, method):
    batch = batch.clone()
    reward = batch["next", "reward"].requires_grad_()
    out = getattr(estimator, method)(batch)
    if method == "value_estimate":
        found = {"value_target": out}
    else:  # TorchRL overwrites the rewards that it standardises
        found = dict(out.exclude(("next", "reward")).flatten_keys())
        if "shifted_valid" in found:  # ours has no agent axes
            found["shifted_valid"] = found["shifted_valid"].all()
    if (target := found["value_target"]).requires_grad:
        found["gradient"] = torch.autograd.grad(target.square().sum(), reward)[0]
    return found


@pytest.mark.filterwarnings("ignore:To copy construct")  # only a tensor gives TorchRL a float64 gamma
@pytest.mark.parametrize("cls", LAMBDAS)
@given(data=st.data(), seed=seeds)
def test_every_entry_and_gradient_is_torchrls(cls, data, seed):
    chosen = data.draw(st.sets(st.sampled_from(sorted(arguments(cls) & set(OPTIONS))), max_size=6))
    chosen |= arguments(cls) & {"gamma", "lmbda", "shifted_budget"}
    options = {key: data.draw(st.sampled_from(OPTIONS[key])) for key in sorted(chosen)}
    options.pop("num_chunks" if options.get("value_chunk_size") else "", None)
    shape = data.draw(st.sampled_from([(3, 3), (2, 7), (4, 2)]))
    agents = (3,) * (cls is MultiAgentGAE or data.draw(st.booleans()))
    critic = data.draw(st.sampled_from([nn.Linear, Mixing, None]))
    extras = data.draw(st.sets(st.sampled_from(["named", "no counts", "edited", "n-step", "float64"])))
    method = data.draw(st.sampled_from(["forward", "forward", "value_estimate"]))
    note(f"{options}, {shape} + {agents}, {critic}, {extras}, {method}")

    torch.manual_seed(seed)
    batch = rollout(*shape, agents, ending=0.3)
    batch["task"] = torch.arange(shape[0]).remainder(2).view(-1, 1).expand(shape)
    batch["next", "truncated"] = batch["next", "done"] & ~batch["next", "terminated"]
    if critic is None or options.get("skip_existing"):
        batch["state_value"], batch["next", "state_value"] = torch.randn(2, *shape, *agents, 1)
    if "named" in extras:
        batch.names = [None, "time"]
        if "edited" in extras and "no counts" not in extras:
            batch["next", "observation"][0, 0] += 1
    if "no counts" in extras:
        del batch["step_count"]
    # TorchRL's vectorised forms mix up the discounts of several agents.
    if "n-step" in extras and not agents:
        batch["steps_to_next_obs"] = torch.randint(1, 3, (*shape, 1))
    network = critic and TensorDictModule(critic(3, 1), ["observation"], ["state_value"])
    if "float64" in extras:
        batch = batch.apply(lambda x: x.double() if x.is_floating_point() else x)
        network = network and network.double()
        if "n-step" in extras or cls in (TD1Estimator, TDLambdaEstimator):
            options["gamma"] = torch.tensor(options["gamma"], dtype=torch.float64)

    try:
        expected = estimates(cls(value_network=network, **options), batch, method)
    except RuntimeError as error:
        # Its convolution mixes dtypes, and an old version edits a reward that its gradient needs.
        edits_reward = VERSION < (0, 13) and options.get("auto_reset_env") and options.get("differentiable")
        assert "float64" in extras or edits_reward, error
        reject()
    assert_close(estimates(wrap(cls(value_network=network, **options)), batch, method), expected, **CLOSE)


@pytest.mark.parametrize("cls", LAMBDAS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_scan_in_pytorch_gives_the_definitions_numbers(cls, layout):
    batch = rollout(agents=(2,))
    with use_backend("reference"):
        found = wrap(make(cls))(LAYOUTS[layout](batch))
    assert_estimates(found, LAYOUTS[layout](by_definition(cls, batch)))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_nan_stays_in_its_episode(backend):
    batch = rollout(1, 9, ending=0)
    batch["next", "done"] = torch.arange(9).view(1, 9, 1) == 3
    batch["next", "reward"][0, 6] = torch.nan
    with use_backend(backend):
        found = wrap(make(GAE))(batch)["advantage"].flatten()
    assert found.isnan().tolist() == [False] * 4 + [True] * 3 + [False] * 2


def test_a_critic_of_known_layers_sees_each_observation_once(monkeypatch):
    batch, rows, linear = rollout(4, 22), [], nn.functional.linear
    monkeypatch.setattr(
        nn.functional, "linear", lambda x, *rest: rows.append(x[..., 0].numel()) or linear(x, *rest)
    )
    wrap(make(GAE))(batch)
    assert rows == [88 + 4 + batch["next", "done"][:, :-1].sum()]


def test_a_frozen_layer_stays_frozen():
    estimator = wrap(make(GAE))
    estimator.value_network[0].module.bias.requires_grad_(False)
    estimator(rollout())
    assert [x.requires_grad for x in estimator.value_network.parameters()] == [True, False]


def test_parameters_and_target_parameters():
    batch, plain = rollout(), make(GAE)
    params = TensorDict.from_module(plain.value_network).apply(torch.randn_like)
    options = {"params": params, "target_params": params.apply(torch.randn_like)}
    assert_close(wrap(make(GAE))(batch.clone(), **options).to_dict(), plain(batch, **options).to_dict())


@since(0, 15, why="the key `valid`")
@pytest.mark.parametrize("layout", ["as collected", "interleaved"])
def test_gaes_own_mask(layout):
    batch = rollout(agents=(2,)).set("use", torch.rand(4, 22, 2) < 0.7)
    ours, plain = wrap(make(GAE, average_gae=True)), make(GAE, average_gae=True)
    ours.set_keys(valid="use"), plain.set_keys(valid="use")
    assert_estimates(ours(LAYOUTS[layout](batch.clone())), LAYOUTS[layout](plain(batch)))


class Halved(TDLambdaEstimator):
    def value_estimate(self, tensordict, **kwargs):
        return super().value_estimate(tensordict, **kwargs) / 2


class OwnRecursion(TD1Estimator):
    def value_estimate(self, tensordict, next_value=None, **_):
        reward, done = tensordict["next", "reward"], tensordict["next", "done"]
        return reward + torch.where(done, next_value, reward.roll(-1, -2))


class OwnValues(GAE):
    def _call_value_nets(self, *args, **kwargs):
        value, after, *rest = super()._call_value_nets(*args, **kwargs)
        return value + 1, after + 1, *rest


class OwnNormalisation(GAE):
    def _normalize_advantage(self, advantage, *args, **kwargs):
        return advantage / advantage.abs().max()


class OwnSignals(GAE):
    def _prepare_signals(self, reward, done, terminated, value):
        return reward.sign(), done, terminated


@pytest.mark.parametrize("cls", [Halved, OwnRecursion, OwnValues, OwnNormalisation, OwnSignals])
@pytest.mark.parametrize("layout", ["as collected", "flat", "interleaved"])
def test_a_step_that_a_subclass_overrides_is_called(cls, layout):
    if not all(hasattr(GAE, name) for name in vars(cls) if not name.startswith("__") and name[0] == "_"):
        pytest.skip("this TorchRL has no such step")
    batch, options = rollout(), {"gamma": 0.9, "value_network": make(GAE).value_network}
    batch["next", "done"] = batch["next", "done"] | (torch.arange(22) == 21).view(22, 1)
    options |= {} if cls is OwnRecursion else {"lmbda": 0.8}
    options |= {"average_gae": True} if cls is OwnNormalisation else {}
    found = wrap(cls(**options))(LAYOUTS[layout](batch.clone()))
    assert_estimates(found, LAYOUTS[layout](cls(**options)(batch)))


def test_an_override_that_would_not_be_called_is_refused():
    class Own(GAE):
        def _get_time_dim(self, time_dim, data):
            return 0

    with pytest.raises(ShapeError, match=r"overrides _get_time_dim.*super\(\).forward"):
        wrap(make(Own))
    assert hasattr(ValueEstimatorBase, "_get_time_dim")


def test_values_keep_their_precision_under_autocast():
    batch = rollout()
    with torch.autocast("cpu", torch.bfloat16):
        found = wrap(make(GAE))(batch.clone())
    assert_close(found["advantage"], make(GAE)(batch)["advantage"], **CLOSE)


def test_the_gradient_in_lambda_at_zero():
    def total(lmbda):
        estimator = wrap(make(GAE, differentiable=True))
        estimator.lmbda = lmbda
        return estimator(batch.clone())["advantage"].sum()

    batch, lmbda = rollout(2, 5), torch.zeros((), requires_grad=True)
    slope = (total(torch.tensor(1e-3)) - total(lmbda)) / 1e-3
    assert_close(torch.autograd.grad(total(lmbda), lmbda)[0], slope, rtol=2e-2, atol=2e-2)

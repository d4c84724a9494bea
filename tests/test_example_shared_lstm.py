import pytest
import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import check_env_specs
from torchrl.modules import set_recurrent_mode
from torchrl.objectives.value import GAE

from torchrl_shapes import to_sequences, wrap

pytest.importorskip("torchrl", minversion="0.15")

from examples import shared_lstm
from examples.shared_lstm import AGENTS, DOORS, OFFERED, agents


def second_batch(policy, envs=AGENTS):
    """It starts inside episodes. With as many environments as agents, no shape reveals a swap of the two."""
    env = shared_lstm.make_env(policy, envs, seed=0)
    *_, batch = Collector(env, policy, frames_per_batch=envs * 11, total_frames=envs * 22)
    assert not batch["is_init"][:, 0].all()
    return batch


def test_only_memory_tells_the_offered_doors_apart():
    actor, _ = shared_lstm.make_networks(memory=False)
    check_env_specs(shared_lstm.make_env(actor, 4, seed=0))
    steps = shared_lstm.make_env(actor, 4000, seed=0).rollout(6, break_when_any_done=False)
    last = steps["next", "done"].squeeze(-1).int().argmax(-1)
    assert last.unique().tolist() == [2, 3, 4, 5]
    door, asked = steps[agents("observation")][:, 0].bool(), steps[torch.arange(4000), last]
    offered = asked[agents("action_mask")][..., :DOORS]
    assert not asked[agents("observation")].any()
    assert offered[door].all() and (offered.sum(-1) == OFFERED).all()
    assert (
        asked["next", "agents", "reward"]
        .squeeze(-1)
        .equal((asked[agents("action")] == door.int().argmax(-1)).float())
    )
    for offer in offered.flatten(0, 1).unique(dim=0):
        shares = door[(offered == offer).all(-1)].float().mean(0)
        torch.testing.assert_close(shares, offer / OFFERED, atol=0.08, rtol=0)


def test_each_agent_has_the_state_of_its_own_episode():
    actor, _ = shared_lstm.make_networks(memory=True)
    lstm = next(x for x in actor.modules() if isinstance(x, torch.nn.LSTM))
    env = shared_lstm.make_env(actor, AGENTS, seed=0)
    (batch,) = Collector(env, actor, frames_per_batch=AGENTS * 20, total_frames=AGENTS * 20)
    for row in batch:
        for episode in torch.arange(20).tensor_split(row["is_init"].nonzero()[1:, 0]):
            steps = row[episode]["agents"]
            expected, _ = lstm(steps["embedding"].transpose(0, 1))
            torch.testing.assert_close(steps["features"].transpose(0, 1), expected)


def test_every_first_ratio_is_one():
    actor, _ = shared_lstm.make_networks(memory=True)
    sequences = to_sequences(second_batch(actor), 4)
    with set_recurrent_mode(True):
        dist = actor.get_dist(sequences.clone())
    valid = sequences["collector", "mask"]
    torch.testing.assert_close(
        dist.log_prob(sequences[agents("action")])[valid], sequences[agents("action_log_prob")][valid]
    )


def test_gae_sees_the_values_of_a_critic_that_went_step_by_step():
    actor, critic = shared_lstm.make_networks(memory=True)
    batch = second_batch(TensorDictSequential(actor, critic[-1]))
    value = batch.pop(agents("state_value"))
    gae = wrap(GAE(gamma=0.9, lmbda=0.0, value_network=critic))
    gae.set_keys(
        value=agents("state_value"),
        reward=agents("reward"),
        advantage=agents("advantage"),
        value_target=agents("value_target"),
    )
    goes_on = ~batch["next", "done"].unsqueeze(-2)
    expected = batch["next", "agents", "reward"] + 0.9 * goes_on * value.roll(-1, 1) - value
    torch.testing.assert_close(gae(batch)[agents("advantage")][:, :-1], expected[:, :-1])


def test_training_stops_if_the_stored_states_are_lost(monkeypatch):
    def forgetful(batch, length):
        sequences = to_sequences(batch, 2)
        sequences[agents("c")].zero_()
        return sequences

    monkeypatch.setattr(shared_lstm, "to_sequences", forgetful)
    with pytest.raises(AssertionError, match="first ratio"):
        shared_lstm.train(True, 1, 0, torch.device("cpu"))


@pytest.mark.slow
def test_the_lstm_beats_every_policy_without_memory(capsys):
    returns = shared_lstm.main(["--batches", "30"])
    assert returns["no memory"] == pytest.approx(1 / OFFERED, abs=0.03)
    assert returns["LSTM"] > 0.9
    assert f"{returns['LSTM']:.3f}" in capsys.readouterr().out


def test_another_error_inside_the_subclass_is_not_blamed_on_the_agents():
    class Named(shared_lstm.SharedLSTM):
        def forward(self, tensordict):
            return super().forward(tensordict)

    actor, critic = shared_lstm.make_networks(memory=True)
    with torch.no_grad():
        batch = shared_lstm.make_env(actor, 2, 0).rollout(3, actor)
    critic[1].__class__, critic[0].module = Named, torch.nn.Linear(shared_lstm.DOORS, 5)
    gae = wrap(GAE(gamma=1, lmbda=1, value_network=critic))
    gae.set_keys(reward=("agents", "reward"), value=("agents", "state_value"))
    with pytest.raises(RuntimeError, match="input_size"):
        gae(batch)

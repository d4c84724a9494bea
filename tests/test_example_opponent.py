from collections import Counter
from functools import partial

import pytest
import torch
from torchrl.collectors import Collector

pytest.importorskip("torchrl", minversion="0.15")
pytest.importorskip("pyspiel")

import pyspiel

from examples import opponent
from examples.opponent import GAME, SEATS, agents


@pytest.mark.parametrize("seat", SEATS)
def test_the_batch_holds_the_learners_moves_and_results(seat):
    """Replays the collected games in OpenSpiel, with the replies that a frozen copy gave."""
    actor, rival, replies = opponent.make_actor(), opponent.Opponent(0), []
    rival.current = opponent.freeze(opponent.make_actor())

    def recorded(data):
        replies.append(int(rival(data)[agents("action")][1 - seat]))
        return data

    env = opponent.make_env(seat, recorded)
    collector = Collector(
        env, actor, frames_per_batch=80, total_frames=80, auto_register_policy_transforms=False
    )
    del replies[: len(replies) - seat]  # Of the resets so far, only the last begins a game that is played.
    (batch,) = collector
    state, results = GAME.new_initial_state(), set()
    for step in batch:
        if state.current_player() != seat:
            state.apply_action(replies.pop(0))
        assert step[agents("on_turn")].flatten().tolist() == [seat == 0, seat == 1]
        assert step[agents("observation")][seat].flatten().tolist() == state.observation_tensor(seat)
        assert step[agents("action_mask")][seat].tolist() == state.legal_actions_mask()
        state.apply_action(int(step[agents("action")][seat]))
        if not state.is_terminal():
            state.apply_action(replies.pop(0))
        assert step["next", "agents", "reward"].flatten().tolist() == state.returns()
        assert step["next", "done"].item() == state.is_terminal()
        if state.is_terminal():
            results.add(state.returns()[seat])
            state = GAME.new_initial_state()
    assert results >= {-1, 1}
    log_prob = actor.get_dist(batch.clone()).log_prob(batch[agents("action")])
    torch.testing.assert_close(log_prob, batch[agents("action_log_prob")])


@pytest.mark.parametrize("move", [lambda x: x.rot90(1, (-2, -1)), lambda x: x.flip(-1)])
def test_the_networks_respect_the_symmetries(move):
    board, on_turn = torch.randn(5, 3, 3, 3), torch.ones(5, dtype=torch.bool)
    policy, value = opponent.BoardNet(9), opponent.BoardNet(1)
    expected = move(policy(board, on_turn).reshape(5, 3, 3)).flatten(1)
    torch.testing.assert_close(policy(move(board), on_turn), expected)
    torch.testing.assert_close(value(move(board), on_turn), value(board, on_turn))


def test_a_frozen_copy_plays_and_stays_as_it_was(monkeypatch):
    copies, played, freeze = [], [], opponent.freeze

    def watched(actor):
        frozen = freeze(actor)
        frozen.register_forward_hook(lambda *_: played.append(True))
        copies.append((frozen, torch.nn.utils.parameters_to_vector(actor.parameters())))
        return frozen

    monkeypatch.setattr(opponent, "freeze", watched)
    monkeypatch.setattr(opponent, "STEPS", 16)
    actor = opponent.train(1, 4, 0, torch.device("cpu"))
    ((frozen, weights),) = copies
    assert played
    assert torch.nn.utils.parameters_to_vector(frozen.parameters()).equal(weights)
    assert not torch.nn.utils.parameters_to_vector(actor.parameters()).equal(weights)


def lowest_cell(data):
    return data.set(agents("action"), data[agents("action_mask")].byte().argmax(-1))


def test_every_game_is_counted_once():
    games, left = [], [GAME.new_initial_state()]
    for state in left:
        if state.is_terminal():
            games.append(state.returns()[0])
        else:
            left += [state.child(x) for x in state.legal_actions()[: 1 if state.current_player() == 0 else 9]]
    found = opponent.against_all(lowest_cell, 0, GAME.new_initial_state())
    assert found == Counter(games) and set(found) == {-1, 0, 1}


def test_the_environment_plays_the_game_with_its_parameters(monkeypatch):
    monkeypatch.setattr(opponent, "GAME", pyspiel.load_game("connect_four(columns=5)"))
    assert opponent.make_env(0, opponent.random_player).reset()[agents("action_mask")].shape == (2, 5)


@pytest.mark.parametrize(("game", "why"), [("mancala", "can move twice"), ("kuhn_poker", "chance moves")])
def test_a_game_that_does_not_fit_is_refused(monkeypatch, game, why):
    class AnyBoard(torch.nn.Linear):
        def forward(self, board, on_turn):
            return super().forward(board)

    monkeypatch.setattr(opponent, "GAME", game := pyspiel.load_game(game))
    monkeypatch.setattr(opponent, "BoardNet", partial(AnyBoard, game.observation_tensor_size()))
    with pytest.raises(ValueError, match=why):
        opponent.train(1, 0, 0, torch.device("cpu"))


def against_random(player, seat, state):
    """The exact mean result against uniformly random moves."""
    if state.is_terminal():
        return state.returns()[seat]
    moves = [opponent.choose(player, state)] if state.current_player() == seat else state.legal_actions()
    return sum(against_random(player, seat, state.child(move)) for move in moves) / len(moves)


@pytest.mark.slow
def test_a_short_run_learns_in_both_seats(monkeypatch, capsys):
    """It is too short to hold the search to a draw in the second seat, so a random opponent measures that."""
    copies, freeze = [], opponent.freeze
    monkeypatch.setattr(opponent, "freeze", lambda actor: copies.append(freeze(actor)) or copies[-1])
    scores = opponent.main(["--random-batches", "10", "--frozen-batches", "5", "--games", "30"])
    assert all(scores["random", seat] < -0.5 for seat in SEATS)
    assert scores["policy", 0] > scores["random", 0] + 0.3
    assert f"{scores['policy', 0]:.2f}" in capsys.readouterr().out
    first, second = (against_random(copies[-1], seat, GAME.new_initial_state()) for seat in SEATS)
    assert first > 0.85 and second > 0.55, (first, second)  # A random player gets 0.30 and -0.30.

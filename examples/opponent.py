"""Learn tic-tac-toe with masked PPO against a random player, and then against frozen copies of the policy.

The opponent is part of the environment. TorchRL's `ConditionalPolicySwitch` plays its moves, so each
collected step is a move of the learner and the reply to it. There is one environment for each seat, and one
network learns from both. The opponent is drawn anew for each batch, from a pool that gains a frozen copy
every few batches. The random player stays in the pool, because it reaches positions that the copies avoid.

At the end, the policy and a random player each meet OpenSpiel's Monte Carlo tree search, which training never
used. A score is the share of wins minus the share of losses. Perfect play is a draw, so against a perfect
opponent the best score is 0. The search favours a few openings, so a draw with it does not show perfect play.
The last column does: it counts the games lost among all those that any opponent could play.

To try another game, change `GAME` and `BoardNet`. The players must take turns one move at a time, with no
chance, and only a tiny game can be played out in every way.
    python examples/opponent.py [--random-batches 20] [--frozen-batches 80] [--seed 0] [--device cpu]

It needs TorchRL 0.15, open-spiel and tqdm.
"""

import argparse
import copy
import random
from collections import Counter
from collections.abc import Callable

import pyspiel
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.envs import ConditionalPolicySwitch, EnvBase, ExplorationType, OpenSpielEnv, set_exploration_type
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from tqdm import tqdm

from torchrl_shapes import MaskedCategorical, ReadActionMask, check, wrap

Player = Callable[[TensorDictBase], TensorDictBase]

GAME = pyspiel.load_game("tic_tac_toe")
SEATS = (0, 1)
STEPS = 128  # The learner's moves in a batch, for each seat.
FREEZE_EVERY = 5  # Batches.
SIMULATIONS = 1000  # For each move of the search.


def agents(name: str) -> tuple[str, str]:
    return ("agents", name)


class BoardNet(nn.Module):
    """A logit for each cell, or one value. It pools the board's 8 symmetries, so one game teaches all eight.

    Both players see the same board, so it takes `on_turn` to tell their rows apart.
    """

    def __init__(self, outputs: int) -> None:
        super().__init__()
        grid = torch.arange(9).reshape(3, 3)
        views = [side.rot90(turns).flatten() for side in (grid, grid.T) for turns in range(4)]
        self.register_buffer("views", torch.stack(views))
        self.layers = nn.Sequential(
            nn.Linear(3 * 9 + 1, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, outputs)
        )

    def forward(self, board: Tensor, on_turn: Tensor) -> Tensor:
        boards = board.flatten(-2)[..., self.views].transpose(-3, -2).flatten(-2)  # [*rows, 8, 27]
        on_turn = on_turn.reshape(*board.shape[:-3], 1, 1).expand(*boards.shape[:-1], 1)
        outputs = self.layers(torch.cat([boards, on_turn], -1))
        if outputs.shape[-1] == 1:
            return outputs.mean(-2)
        return outputs.gather(-1, self.views.argsort().expand_as(outputs)).sum(-2)  # Each view, turned back.


def from_board(outputs: int, name: str) -> TensorDictModule:
    return TensorDictModule(BoardNet(outputs), [agents("observation"), agents("on_turn")], [agents(name)])


def make_actor() -> ProbabilisticActor:
    return ProbabilisticActor(
        from_board(GAME.num_distinct_actions(), "logits"),
        in_keys={"logits": agents("logits"), "mask": agents("action_mask")},
        out_keys=[agents("action")],
        distribution_class=MaskedCategorical,
        return_log_prob=True,
    )


def random_player(data: TensorDictBase) -> TensorDictBase:
    mask = data[agents("action_mask")]
    return data.set(agents("action"), MaskedCategorical(torch.zeros(mask.shape), mask=mask).sample())


def freeze(actor: nn.Module) -> nn.Module:
    """A copy that training does not change. It is on the CPU, where the games are played."""
    return copy.deepcopy(actor).cpu().requires_grad_(False)


class Opponent:
    """Plays as one member of a pool, which at first holds only the random player."""

    def __init__(self, seed: int) -> None:
        self.pool: list[Player] = [random_player]
        self.current = self.pool[0]
        self.rng = random.Random(seed)

    def draw(self) -> None:
        self.current = self.rng.choice(self.pool)

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        # Only the action goes back, so that a copy's logits and log-probs cannot pass for the learner's.
        return data.set(agents("action"), self.current(data.copy())[agents("action")])


def make_env(seat: int, opponent: Player) -> EnvBase:
    """The game as the player in `seat` meets it. In seat 1, a reset includes the opponent's first move."""
    env = OpenSpielEnv(str(GAME), categorical_actions=True)
    env = env.append_transform(ReadActionMask(turn_key="on_turn"))  # First, as the opponent needs the mask.
    reply = ConditionalPolicySwitch(opponent, lambda data: data["current_player"] == 1 - seat)
    return env.append_transform(reply)


def train(random_batches: int, frozen_batches: int, seed: int, device: torch.device) -> ProbabilisticActor:
    if GAME.max_chance_outcomes():
        raise ValueError(f"{GAME} has chance moves, which this example cannot evaluate.")
    torch.manual_seed(seed)
    actor, critic = make_actor().to(device), from_board(1, "state_value").to(device)
    keys = {name: agents(name) for name in ("reward", "advantage", "value_target")}
    keys["value"] = agents("state_value")
    gae = wrap(GAE(gamma=1.0, lmbda=0.8, value_network=critic)).to(device)
    gae.set_keys(**keys)
    # Each step has a row for the opponent too. It is never on turn there, so only the critic learns from it.
    loss = wrap(ClipPPOLoss(actor, critic, entropy_coeff=0.1), turn_key="on_turn").to(device)
    loss.set_keys(action=agents("action"), sample_log_prob=agents("action_log_prob"), **keys)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3)

    batches, opponent = random_batches + frozen_batches, Opponent(seed)
    collectors = [
        Collector(
            make_env(seat, opponent),
            actor,
            frames_per_batch=STEPS,
            total_frames=batches * STEPS,
            env_device="cpu",
            policy_device=device,
            storing_device=device,
            auto_register_policy_transforms=False,
        )
        for seat in SEATS
    ]
    bar = tqdm(range(batches), unit="batch")
    by_seat = zip(*collectors, strict=True)
    for number in bar:
        if number >= random_batches and (number - random_batches) % FREEZE_EVERY == 0:
            opponent.pool.append(freeze(actor))
        opponent.draw()
        with torch.no_grad():
            own = [gae(batch) for batch in next(by_seat)]
        if any((batch["current_player"] != seat).any() for seat, batch in zip(SEATS, own, strict=True)):
            raise ValueError(f"In {GAME} a player can move twice, but the opponent makes only one reply.")
        steps = torch.cat(own)
        if number == 0:
            check(steps, loss, collectors[0].env).raise_if_failed()
        for _ in range(4):
            for index in torch.randperm(len(steps), device=device).chunk(2):
                terms = loss(steps[index])
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                optimizer.step()
        rewards = steps["next", "agents", "reward"][steps[agents("on_turn")]]
        score = float(rewards.sum() / steps["next", "done"].sum())
        bar.set_postfix(opponents=len(opponent.pool), score=f"{score:.2f}", refresh=False)
    for collector in collectors:
        collector.shutdown()
    return actor


def choose(player: Player, state: pyspiel.State) -> int:
    """The move of `player` in a state of OpenSpiel's own. A policy plays its likeliest move."""
    row = TensorDict(
        observation=torch.tensor(state.observation_tensor()).reshape(GAME.observation_tensor_shape()),
        action_mask=torch.tensor(state.legal_actions_mask(), dtype=torch.bool),
        on_turn=torch.tensor(True),
    )
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return int(player(TensorDict(agents=row))[agents("action")])


def against_search(player: Player, seat: int, games: int, seed: int) -> Counter[float]:
    """How often `player` won (1), drew (0) and lost (-1)."""
    rollouts = pyspiel.RandomRolloutEvaluator(n_rollouts=1, seed=seed)
    search = pyspiel.MCTSBot(
        GAME,
        rollouts,
        uct_c=2,
        max_simulations=SIMULATIONS,
        max_memory_mb=100,
        solve=True,
        seed=seed,
        verbose=False,
    )
    results: Counter[float] = Counter()
    for _ in range(games):
        state = GAME.new_initial_state()
        while not state.is_terminal():
            state.apply_action(
                choose(player, state) if state.current_player() == seat else search.step(state)
            )
        results[state.returns()[seat]] += 1
    return results


def against_all(player: Player, seat: int, state: pyspiel.State) -> Counter[float]:
    """The same count over every game that can follow `state`, for a `player` that plays no random move."""
    if state.is_terminal():
        return Counter([state.returns()[seat]])
    moves = [choose(player, state)] if state.current_player() == seat else state.legal_actions()
    return sum((against_all(player, seat, state.child(move)) for move in moves), Counter())


def main(argv: list[str] | None = None) -> dict[tuple[str, int], float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--random-batches", type=int, default=20, help="with no copies (default: 20)")
    parser.add_argument("--frozen-batches", type=int, default=80, help="with copies (default: 80)")
    parser.add_argument("--games", type=int, default=200, help="against the search, a seat (default: 200)")
    parser.add_argument("--seed", type=int, default=0, help="random seed (default: 0)")
    parser.add_argument("--device", type=torch.device, default="cpu", help="for the learner (default: cpu)")
    args = parser.parse_args(argv)
    if args.frozen_batches < 0 or min(args.random_batches, args.games) < 1:
        parser.error("--random-batches and --games must be 1 or more, and --frozen-batches 0 or more")
    if not 0 <= args.seed < 2**31:
        parser.error("--seed must be from 0 to 2147483647, as OpenSpiel takes no other")
    torch.set_num_threads(1)  # The networks are too small to gain from more.

    actor = train(args.random_batches, args.frozen_batches, args.seed, args.device)
    print(f"Against a search with {SIMULATIONS} simulations a move:")
    print(f"{'player':8}{'moves':8}{'won':>6}{'drew':>6}{'lost':>6}{'score':>8}  lost against any opponent")
    scores = {}
    for name, player in (("random", random_player), ("policy", freeze(actor))):
        for seat, turn in zip(SEATS, ("first", "second"), strict=True):
            results = against_search(player, seat, args.games, args.seed)
            scores[name, seat] = score = (results[1] - results[-1]) / args.games
            row = f"{name:8}{turn:8}{results[1]:6}{results[0]:6}{results[-1]:6}{score:8.2f}"
            if name == "policy":
                every = against_all(player, seat, GAME.new_initial_state())
                row += f"  {every[-1]} of {every.total()}"
            print(row)
    return scores


if __name__ == "__main__":
    main()

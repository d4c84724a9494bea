"""Advice on networks with a memory is followed, and compared with the same networks run by hand."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.modules import QValueModule, set_recurrent_mode
from torchrl.objectives import ClipPPOLoss, DQNLoss

from torchrl_shapes import ShapeError, ShapeWarning, wrap

from ..harm.test_networks import transformer  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def test_a_transformer_without_double_dqn(transformer):  # noqa: F811
    _, critic, batch = transformer
    head = TensorDictModule(nn.Linear(8, 2), ["x"], ["action_value"])
    q = TensorDictSequential(critic[0], head, QValueModule("categorical"))
    options = {"action_space": "categorical", "reduction": "none"}
    with pytest.raises(ShapeError, match="double_dqn=False"):
        wrap(DQNLoss(q, double_dqn=True, **options))(batch.clone())
    found = wrap(DQNLoss(q, double_dqn=False, **options))(batch.clone())["loss"]
    for start, stop in (0, 5), (5, 10), (10, 11):
        steps = batch[:, start:stop]
        seen = torch.cat([steps["observation"], steps["next", "observation"][:, -1:]], 1)
        is_init = (torch.arange(seen.shape[1]) == 0).expand(2, -1).unsqueeze(-1)
        with set_recurrent_mode(True):
            values = q(TensorDict(observation=seen, is_init=is_init, batch_size=seen.shape[:2]))[
                "action_value"
            ]
        target = steps["next", "reward"] + 0.99 * values[:, 1:].amax(-1, True) * ~steps["next", "terminated"]
        error = values[:, :-1].gather(-1, steps["action"].unsqueeze(-1)) - target
        assert_close(found[:, start:stop], error[..., 0].square(), atol=1e-4, rtol=1e-4)


def test_whole_episodes_that_begin_with_skipped_steps(transformer):  # noqa: F811
    actor, critic, batch = transformer
    expected = ClipPPOLoss(actor, critic)(batch.clone())
    for steps in batch, batch["next"]:
        steps["step_count"] = steps["step_count"] + 3
    loss = wrap(ClipPPOLoss(actor, critic))
    with pytest.warns(ShapeWarning, match='leave "step_count" out'):
        loss(batch.clone())
    found = loss(batch.exclude("step_count"))
    for key in "loss_objective", "loss_critic":
        assert_close(found[key], expected[key])

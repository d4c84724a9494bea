"""Slates and `top_mask` compile as one graph, and export."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

from torchrl_shapes import MaskedPlackettLuce, top_mask, wrap

from ..test_export import EXPORTERS, FEATURES, N, inputs
from . import by_hand
from .test_training import collect, make_actor, make_critic

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")


def use(logits, mask, slate):
    dist = MaskedPlackettLuce(logits, mask=mask, k=3)
    return dist.log_prob(slate), dist.mode, top_mask(logits, mask, k=3, p=0.8), dist.sample(), dist.entropy()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph(backend):
    torch._dynamo.reset()
    logits, mask = torch.randn(7, N, requires_grad=True), inputs(7, torch.int8)[1]
    slate = MaskedPlackettLuce(logits, mask=mask, k=3).sample()
    compiled = torch.compile(use, fullgraph=True, backend=backend)
    found, wanted = compiled(logits, mask, slate), use(logits, mask, slate)
    assert_close(found[:3], wanted[:3])
    assert_close(*(torch.autograd.grad(x[0].sum(), logits) for x in (found, wanted)))
    assert by_hand.log_probs(logits, mask, found[3]).isfinite().all() and (found[4] > 0).all()
    mask[0, 0], slate[1, 1], slate[2, 0] = 2, slate[1, 0], N
    found = compiled(logits, mask, slate)
    assert found[0].isnan().tolist() == [True] * 3 + [False] * 4 and not found[2][0].any()


@pytest.mark.slow
def test_a_wrapped_loss_with_padding_is_one_graph():
    torch._dynamo.reset()
    batch = collect(actor := make_actor(2)).set(("collector", "mask"), torch.arange(4) < 3)
    batch["action"][-1] = 0
    loss = wrap(ClipPPOLoss(actor, make_critic()))
    found = torch.compile(loss, fullgraph=True, backend="aot_eager")(batch)
    assert_close(found["loss_objective"], loss(batch)["loss_objective"])
    assert found["loss_entropy"] < 0


class Policy(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.layer = nn.Linear(FEATURES, N)
        self.actor = ProbabilisticActor(
            TensorDictModule(self.layer, ["observation"], ["logits"]),
            ["logits", "mask"],
            distribution_class=MaskedPlackettLuce,
            distribution_kwargs={"k": k},
            return_log_prob=True,
        ).select_out_keys("action", "action_log_prob")

    def forward(self, observation, mask):
        narrow = top_mask(self.layer(observation), mask, k=4, p=0.8)
        return *self.actor(observation=observation, mask=mask), narrow


@pytest.mark.slow
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(("k", "mode"), [(3, "DETERMINISTIC"), (3, "RANDOM"), (1, "RANDOM")])
@torch.no_grad()
def test_an_exported_actor_is_right_at_any_batch_size(tmp_path, exporter, k, mode):
    policy = Policy(k).eval()
    policy.layer.bias[1] += 120 * (mode == "DETERMINISTIC")
    with set_exploration_type(getattr(ExplorationType, mode)):
        run = EXPORTERS[exporter](policy, inputs(5, torch.bool), tmp_path)
    for rows in 1, 3, N, 50:
        observation, mask = inputs(rows, torch.bool)
        mask[2:3] = False
        slate, log_prob, narrow = run(observation, mask)
        logits = policy.layer(observation)
        assert_close(log_prob, by_hand.log_probs(logits, mask, slate).float())
        assert narrow.equal(top_mask(logits, mask, k=4, p=0.8))
        is_greedy = slate.equal(MaskedPlackettLuce(logits, mask=mask, k=k).mode)
        assert is_greedy if mode == "DETERMINISTIC" else rows < 50 or not is_greedy

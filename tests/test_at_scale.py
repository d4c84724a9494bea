"""What TorchRL users already run, beside a wrapped loss: worker processes and checkpoints."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import GymEnv
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

from torchrl_shapes import MaskedCategorical, ReadActionMask, check, wrap

from .objectives.cases import assert_same, results
from .objectives.test_layouts import contract_case


def taxi():
    return GymEnv("Taxi-v4", categorical_action_encoding=True).append_transform(ReadActionMask())


def networks():
    net = TensorDictModule(nn.Embedding(500, 6), ["observation"], ["logits"])
    keys = {"logits": "logits", "mask": "action_mask"}
    actor = ProbabilisticActor(net, keys, distribution_class=MaskedCategorical, return_log_prob=True)
    return actor, TensorDictModule(nn.Embedding(500, 1), ["observation"], ["state_value"])


@pytest.mark.slow
def test_a_multi_process_collector():
    actor, critic = networks()
    loss = wrap(ClipPPOLoss(actor, critic))
    collector = MultiSyncCollector([taxi, taxi], actor, frames_per_batch=64, total_frames=128)
    try:
        for batch in collector:
            check(batch, loss).raise_if_failed()  # legal actions, and the workers' log-probs are ours
            actor[0].module.weight.data.normal_()
            collector.update_policy_weights_()
    finally:
        collector.shutdown()


@pytest.mark.parametrize("saved_wrapped", [True, False])
def test_checkpoints_load_both_ways(tmp_path, saved_wrapped):
    case, _ = contract_case()
    saved, loaded = (wrap(case.loss()), case.loss())[:: 1 if saved_wrapped else -1]
    for parameter in saved.parameters():
        parameter.data.normal_()
    torch.save(saved.state_dict(), tmp_path / "loss.pt")
    loaded.load_state_dict(torch.load(tmp_path / "loss.pt", weights_only=False))
    assert_same(results(loaded, case.batch), results(saved, case.batch))

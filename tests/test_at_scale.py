"""What TorchRL users already run, on loopback: worker processes, DistributedDataParallel and the trainer."""

import socket

import pytest
import torch
import torch.distributed as dist
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import GymEnv, SerialEnv
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from torchrl.trainers.algorithms import PPOTrainer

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


def gradient(module, batch):
    out = module(batch)
    (out["loss_objective"] + out["loss_entropy"] + out["loss_critic"]).backward()
    return [parameter.grad for parameter in module.parameters()]


def rank_main(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    case, batch = contract_case()
    module = DistributedDataParallel(wrap(case.loss()))
    torch.save(gradient(module, batch.chunk(2)[rank]), folder / f"{rank}.pt")
    del module  # as the group's last owner, it can deadlock with gloo's thread over the GIL
    dist.destroy_process_group()


@pytest.mark.slow
def test_distributed_data_parallel_gives_the_single_process_gradient(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    )
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)
    case, _ = contract_case()
    expected = gradient(case.loss(), case.batch)
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:.*experimental")
def test_torchrls_trainer_saves_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_BACKEND", "torch")
    file = tmp_path / "trainer.pt"

    def trainer(frames):
        actor, critic = networks()
        env = SerialEnv(2, taxi)
        loss = wrap(ClipPPOLoss(actor, critic))
        return PPOTrainer(
            collector=Collector(env, actor, frames_per_batch=32, total_frames=frames),
            total_frames=frames,
            frame_skip=1,
            optim_steps_per_batch=1,
            loss_module=loss,
            optimizer=torch.optim.Adam(loss.parameters(), 0.01),
            gae=wrap(GAE(gamma=0.9, lmbda=0.9, value_network=critic)),
            save_trainer_file=file,
            save_trainer_interval=1,
            progress_bar=False,
        )

    def weights(run):
        return [parameter.detach().clone() for parameter in run.loss_module.parameters()]

    first = trainer(64)
    start = weights(first)
    first.train()
    second = trainer(128).load_from_file(file, weights_only=False)
    assert_close(weights(second), weights(first))
    assert second.collected_frames == 64
    second.train()
    assert second.collected_frames == 128
    assert not any(
        a.equal(b) or b.equal(c) for a, b, c in zip(start, weights(first), weights(second), strict=True)
    )


@pytest.mark.parametrize("saved_wrapped", [True, False])
def test_checkpoints_load_both_ways(tmp_path, saved_wrapped):
    case, _ = contract_case()
    saved, loaded = (wrap(case.loss()), case.loss())[:: 1 if saved_wrapped else -1]
    for parameter in saved.parameters():
        parameter.data.normal_()
    torch.save(saved.state_dict(), tmp_path / "loss.pt")
    loaded.load_state_dict(torch.load(tmp_path / "loss.pt", weights_only=False))
    assert_same(results(loaded, case.batch), results(saved, case.batch))

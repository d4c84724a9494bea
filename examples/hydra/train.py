"""Masked PPO on Taxi with TorchRL's trainer. Override any setting, as in `python train.py seed=1`."""

import hydra
import torch
import torchrl.trainers.algorithms.configs  # noqa: F401  (it fills Hydra's config store)
from hydra.utils import instantiate
from omegaconf import DictConfig
from torchrl.trainers import Trainer

from torchrl_shapes import wrap


def build(cfg: DictConfig) -> Trainer:
    torch.manual_seed(cfg.seed)
    actor = instantiate(cfg.actor)  # once, so that the collector plays the network that the loss trains
    trainer = instantiate(cfg.trainer, collector={"policy": actor}, loss_module={"actor_network": actor})
    trainer.collector.reset()  # the trainer seeded the environment, which left the first mask stale
    if cfg.resume:
        trainer.load_from_file(cfg.resume)
    return wrap(trainer)


@hydra.main(config_path=".", config_name="masked_ppo", version_base="1.3")
def main(cfg: DictConfig) -> None:
    build(cfg).train()


if __name__ == "__main__":
    main()

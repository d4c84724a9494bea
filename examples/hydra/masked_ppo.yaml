defaults:
  - env@env: transformed_env
  - env@env.base_env: gym
  - trainer@trainer: ppo
  - collector@trainer.collector: sync
  - loss@trainer.loss_module: ppo
  - optimizer@trainer.optimizer: adam
  - replay_buffer@trainer.replay_buffer: base
  - storage@trainer.replay_buffer.storage: lazy_tensor
  - sampler@trainer.replay_buffer.sampler: without_replacement
  - logger@trainer.logger: csv
  - _self_

seed: 0
resume: null

env:
  base_env:
    env_name: Taxi-v4
    categorical_action_encoding: true
  transform:
    _target_: torchrl_shapes.ReadActionMask

actor:
  _target_: torchrl.modules.ProbabilisticActor
  _convert_: all
  module:
    _target_: tensordict.nn.TensorDictModule
    module: {_target_: torch.nn.Embedding, num_embeddings: 500, embedding_dim: 6}
    in_keys: [observation]
    out_keys: [logits]
  in_keys: {logits: logits, mask: action_mask}
  distribution_class: {_target_: hydra.utils.get_class, path: torchrl_shapes.MaskedCategorical}
  return_log_prob: true

trainer:
  total_frames: 100_000
  # With no `gae`, the trainer builds one from these two and the loss's own critic.
  gamma: 0.99
  lmbda: 0.95
  seed: ${seed}
  optim_steps_per_batch: null
  log_interval: 0
  save_trainer_file: ${hydra:runtime.output_dir}/checkpoint
  checkpoint: {_target_: torchrl.checkpoint.Checkpoint}
  collector:
    create_env_fn: ${env}
    frames_per_batch: 2048
    auto_register_policy_transforms: false
  loss_module:
    entropy_coeff: 0.01
    critic_network:
      _target_: torchrl.modules.ValueOperator
      _convert_: all
      in_keys: [observation]
      module: {_target_: torch.nn.Embedding, num_embeddings: 500, embedding_dim: 1}
  optimizer:
    lr: 0.1
  replay_buffer:
    batch_size: 256
    storage:
      max_size: ${trainer.collector.frames_per_batch}
  logger:
    exp_name: masked_ppo
    log_dir: ${hydra:runtime.output_dir}

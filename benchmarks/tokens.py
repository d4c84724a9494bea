"""The contenders for token policies: GRPO on a language model, and a loss on its last layer."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.modules.llm import TransformersWrapper
from torchrl.objectives.llm import GRPOLoss

from torchrl_shapes import masked_linear_log_prob_and_entropy, masked_log_prob_and_entropy, wrap

from .contenders import Calls

ALL_LOGITS, LIGER = "our kernel on all the logits", "Liger"


def grpo(sequences: int, length: int, n: int, device: str) -> Calls:
    """The loss and backward, on a Qwen2 of one layer and 64 features. Prompts are a quarter of the tokens."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = Qwen2ForCausalLM(Qwen2Config(vocab_size=n, num_hidden_layers=1, **sizes)).to(device).eval()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"_": 0})), pad_token="_")
    actor = TransformersWrapper(
        model, tokenizer=tokenizer, input_mode="tokens", generate=False, pad_output=True
    )
    full = torch.randint(1, n, (sequences, length), device=device)
    entries = {
        "tokens": {"full": full, "prompt": full[:, : length // 4]},
        "masks": {"all_attention_mask": full > 0},
    }
    batch = TensorDict(entries, [sequences]).set("advantage", torch.randn(sequences, 1, 1, device=device))
    with torch.no_grad():
        batch["log_probs", "full"] = actor(batch.clone())["log_probs", "full"]

    def step(loss: GRPOLoss) -> tuple[Tensor, ...]:
        out = loss(batch)
        total = out.loss_objective + out.loss_entropy
        return total, torch.autograd.grad(total, [*model.parameters()])[1]

    return {"ours": partial(step, wrap(GRPOLoss(actor))), "TorchRL": partial(step, GRPOLoss(actor))}


def last_layer(rows: int, n: int, features: int, device: str, mask: Tensor | None = None) -> Calls:
    """GRPO's objective and its gradients, from the last hidden state. Liger takes no mask of tokens."""
    hidden = torch.randn(8, rows // 8, features, device=device, requires_grad=True)
    weight = (torch.randn(n, features, device=device) / features**0.5).requires_grad_()
    mask = None if mask is None else mask.unflatten(0, (8, -1))
    action = torch.randint(n, hidden.shape[:2], device=device) if mask is None else mask.byte().argmax(-1)
    advantage = torch.randn(8, device=device)
    with torch.no_grad():
        old = masked_linear_log_prob_and_entropy(hidden, weight, mask, action)[0] + 0.1

    def objective(log_prob: Tensor) -> Tensor:
        ratio = (log_prob - old).exp()
        return -torch.minimum(ratio * advantage[:, None], ratio.clamp(0.8, 1.2) * advantage[:, None]).mean()

    losses: dict[str, Callable[[], Tensor]] = {
        "ours": lambda: objective(masked_linear_log_prob_and_entropy(hidden, weight, mask, action)[0]),
        ALL_LOGITS: lambda: objective(masked_log_prob_and_entropy(hidden @ weight.T, mask, action)[0]),
    }
    if mask is None and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

        liger, every = LigerFusedLinearGRPOLoss(beta=0, use_ref_model=False), torch.ones_like(old)
        losses[LIGER] = lambda: liger(hidden, weight, action, every, advantage, old_per_token_logps=old)[0]

    def step(loss: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        return (total := loss()), *torch.autograd.grad(total, (hidden, weight))

    return {name: partial(step, loss) for name, loss in losses.items()}

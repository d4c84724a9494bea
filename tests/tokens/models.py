"""A tiny language model in TorchRL's wrapper, and its batches."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl.modules.llm import TransformersWrapper

from ..strategies import legal_rows

tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
N = 40
OLD, REFERENCE = ("log_probs", "full"), ("next", "ref_log_probs", "full")


def make_actor(is_padded=True):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(vocab_size=N, num_hidden_layers=1, initializer_range=0.5, **sizes)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0}))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    model = transformers.Qwen2ForCausalLM(config).eval()
    return TransformersWrapper(
        model, tokenizer=tokenizer, input_mode="tokens", generate=False, pad_output=is_padded
    )


class Sequences:
    """Sequences of the given `lengths`, padded on the left. The last `responses` tokens follow the prompt."""

    def __init__(self, actor, lengths=(6, 4, 5), responses=3, is_masked=False):
        self.actor, self.lengths, self.responses, size = (
            actor,
            lengths,
            responses,
            (len(lengths), max(lengths)),
        )
        place = torch.arange(size[1]).expand(size)
        self.is_real, self.is_response = (
            place >= size[1] - torch.tensor(lengths)[:, None],
            place >= size[1] - responses,
        )
        self.is_assistant = self.is_response & (place != size[1] - 2)
        self.tokens = torch.randint(1, N, size) * self.is_real
        self.legal = legal_rows(size, [N])[0].scatter(-1, self.tokens[..., None], True) | (not is_masked)
        self.legal |= ~self.is_response[..., None]
        with torch.no_grad():
            self.fresh = self.scores()[0].float()
        self.old, self.reference = self.fresh + 0.3 * torch.randn(2, *size)
        self.advantage = torch.randn(*size, 1)

    def scores(self):
        """The log-prob and entropy in float64. As in TorchRL, a sequence's first logits are 0."""
        logits = self.actor.model(self.tokens, attention_mask=self.is_real).logits.double()
        logits = torch.cat([0 * logits[:, :1], logits[:, :-1]], 1)
        log = logits.masked_fill(~self.legal, -1e9).log_softmax(-1)
        return log.gather(-1, self.tokens[..., None])[..., 0], -(log.exp() * log).sum(-1)

    def scored(self, strategy):
        return {"sft": self.is_response, "rlhf": self.is_assistant, "generic": self.is_real}[strategy]

    def batch(self, **more):
        entries = {
            ("tokens", "full"): self.tokens,
            OLD: self.old,
            REFERENCE: self.reference,
            "advantage": self.advantage,
        }
        entries |= {
            ("masks", "all_attention_mask"): self.is_real,
            ("masks", "all_assistant_mask"): self.is_assistant,
        }
        entries |= more | {("tokens", "prompt"): self.tokens[:, : -self.responses]}
        if self.actor.pad_output:
            return TensorDict(entries, [len(self.lengths)]).clone()
        rows = []
        for at, length in enumerate(self.lengths):
            start = max(self.lengths) - length
            rows.append(
                TensorDict({key: x[at, start:] if x.shape[1] > 1 else x[at] for key, x in entries.items()})
            )
        return lazy_stack(rows).clone()

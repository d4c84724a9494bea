"""What is known of a network's modules. Any that is not known may mix rows, along time or otherwise."""

from typing import Any

import torchrl.modules
from tensordict import NestedKey
from tensordict import nn as tensordict_nn
from torch import nn
from torchrl.modules import GRUModule, LSTMModule

from ..._compat import TransformerModule, has_hooks
from ...layers import MaskedLinear

_WITH_STATE = (LSTMModule, GRUModule)
MEMORIES = (*_WITH_STATE, TransformerModule)  # the last keeps its past in a cache, and not in the batch


def _classes(package: Any, names: str) -> frozenset[type]:
    return frozenset(getattr(package, name) for name in names.split())


_LAYERS = (
    _classes(nn, "Identity Linear Embedding LayerNorm RMSNorm Dropout")
    | _classes(nn, "ELU GELU LeakyReLU Mish ReLU SELU SiLU Sigmoid Softplus Tanh")
    | {MaskedLinear}
)
_ROW_WISE = _LAYERS.union(
    _classes(nn, "Sequential ModuleList ModuleDict"),
    _classes(tensordict_nn, "TensorDictModule TensorDictSequential"),
    _classes(tensordict_nn, "NormalParamExtractor AddStateIndependentNormalScale"),
    _classes(tensordict_nn, "ProbabilisticTensorDictModule ProbabilisticTensorDictSequential"),
    _classes(torchrl.modules, "SafeModule SafeSequential"),
    _classes(torchrl.modules, "SafeProbabilisticModule SafeProbabilisticTensorDictSequential"),
    _classes(torchrl.modules, "MLP ProbabilisticActor QValueActor QValueModule ValueOperator"),
)


def is_known(network: Any) -> bool:
    """Whether each row's output depends on that row alone, or on the earlier steps of its own fragment."""
    kind = getattr(type(network), "_network_class", type(network))  # of a view
    if kind in _WITH_STATE:
        return not has_hooks(network) and not is_bidirectional(network)
    if kind not in _ROW_WISE or has_hooks(network):
        return False
    if kind in _LAYERS:
        return True
    if isinstance(network, tensordict_nn.TensorDictModule):  # it may hold a plain function
        return is_known(network.module)
    return all(map(is_known, network.children()))


def _modules(network: Any) -> list[nn.Module]:
    return list(network.modules()) if isinstance(network, nn.Module) else []


def is_bidirectional(network: Any) -> bool:
    return any([isinstance(x, nn.RNNBase) and x.bidirectional for x in _modules(network)])  # noqa: C419


def is_random(network: Any) -> bool:
    """Whether a known network gives the same row another output each time."""
    return any(isinstance(x, nn.Dropout) and x.training for x in _modules(network))


def memories(*networks: Any) -> list[Any]:
    """The modules that read time along the last batch axis, and restart where `"is_init"` is set."""
    return [x for network in networks for x in _modules(network) if isinstance(x, MEMORIES)]


def stateless(memories: list[Any]) -> list[Any]:
    """Those of `memories` that can start only at the first step of an episode."""
    return [module for module in memories if not isinstance(module, _WITH_STATE)]


def state_keys(memories: list[Any]) -> dict[NestedKey, NestedKey]:
    """Where `memories` read each state, and where they write it after a step."""
    return {
        key: after
        for module in memories
        for key, after in zip(module.in_keys[1:-1], module.out_keys[1:], strict=True)
    }

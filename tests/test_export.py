"""An actor goes through every tracer, and the result is right at any batch size."""

from copy import deepcopy

import onnxruntime
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor

from torchrl_shapes import MaskedCategorical, MaskedLinear, MaskedMultiCategorical, MaskedOneHotCategorical

from . import oracle
from .objectives.test_structured import HEADS, Game
from .strategies import legal_rows

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning",
    "ignore:.*torch.jit",
    "ignore:You are using the legacy TorchScript-based ONNX export",
    "ignore:The feature will be removed",  # inside that exporter
    "ignore:.*The axis name. batch will not be used",  # both inputs have that one axis
)
N, FEATURES = 6, 3
KINDS = {
    "index": (MaskedCategorical, {}),
    "one-hot": (MaskedOneHotCategorical, {}),
    "heads": (MaskedMultiCategorical, {"nvec": [2, 4]}),
    "temperature": (MaskedCategorical, {"temperature": 0.5}),
}


class Policy(nn.Module):
    def __init__(self, kind, is_masked_layer):
        super().__init__()
        self.kind, (cls, self.options) = kind, KINDS[kind]
        self.layer = (MaskedLinear if is_masked_layer else nn.Linear)(FEATURES, N)
        net = TensorDictModule(self.layer, ["observation", "mask"][: 1 + is_masked_layer], ["logits"])
        self.actor = ProbabilisticActor(
            TensorDictSequential(net),
            ["logits", "mask"],
            distribution_class=cls,
            distribution_kwargs=self.options,
            return_log_prob=True,
        ).select_out_keys("action", "action_log_prob")

    def forward(self, observation, mask):
        return self.actor(observation=observation, mask=mask)


def inputs(rows, dtype):
    mask = torch.rand(rows, N) < 0.5
    mask[:, [1, 4]] = True
    return torch.randn(rows, FEATURES), mask.to(dtype)


def onnx(dynamo):
    def export(policy, example, path):
        names = ["observation", "mask"]
        sizes = (
            {"dynamic_shapes": [{0: "batch"}] * 2}
            if dynamo
            else {"dynamic_axes": {x: {0: "batch"} for x in names}}
        )
        torch.onnx.export(policy, example, path / "actor.onnx", input_names=names, dynamo=dynamo, **sizes)
        session = onnxruntime.InferenceSession(path / "actor.onnx", providers=["CPUExecutionProvider"])
        return lambda *args: map(
            torch.tensor, session.run(None, {k: x.numpy() for k, x in zip(names, args, strict=True)})
        )

    return export


def exported(policy, example, _):
    batch = torch.export.Dim("batch")
    return torch.export.export(policy, example, dynamic_shapes=[{0: batch}] * 2).module()


def symbolic(policy, example, _):
    copy = deepcopy(policy)

    def call(parameters, *args):
        return torch.func.functional_call(copy, parameters, args)

    traced = make_fx(call, tracing_mode="symbolic")(parameters := dict(policy.named_parameters()), *example)
    return lambda *args: traced(parameters, *args)


EXPORTERS = {
    "export": exported,
    "make_fx": symbolic,
    "jit": lambda policy, example, _: torch.jit.trace(policy, example, check_trace=False),
    "onnx": onnx(dynamo=True),
    "onnx from jit": onnx(dynamo=False),
}
CASES = [
    ("index", x, y, z) for x, y, z in [(False, torch.bool, "DETERMINISTIC"), (True, torch.int8, "RANDOM")]
]
CASES += [
    ("one-hot", True, torch.bool, "DETERMINISTIC"),
    ("heads", False, torch.float32, "RANDOM"),
    ("temperature", True, torch.bool, "DETERMINISTIC"),
]


@pytest.mark.slow
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(("kind", "is_masked_layer", "dtype", "mode"), CASES, ids=str)
@torch.no_grad()
def test_an_exported_actor_is_right_at_any_batch_size(tmp_path, exporter, kind, is_masked_layer, dtype, mode):
    policy = Policy(kind, is_masked_layer).eval()
    with set_exploration_type(getattr(ExplorationType, mode)):
        run = EXPORTERS[exporter](policy, inputs(5, dtype), tmp_path)
    nvec = policy.options.get("nvec", [N])
    for rows in 1, N, 200:
        observation, mask = inputs(rows, dtype)
        action, log_prob = run(observation, mask)
        logits = nn.Linear.forward(policy.layer, observation) / policy.options.get("temperature", 1)
        index = action.argmax(-1, keepdim=True) if kind == "one-hot" else action.reshape(rows, -1)
        wanted = oracle.log_prob(logits, mask.bool(), index, nvec).float()
        assert wanted.isfinite().all()
        assert_close(log_prob, wanted)
        heads = logits.masked_fill(mask == 0, -torch.inf).split(nvec, -1)
        is_greedy = index.equal(torch.stack([head.argmax(-1) for head in heads], -1))
        assert is_greedy if mode == "DETERMINISTIC" else rows < 200 or not is_greedy


def score(logits, mask, action):
    dist = MaskedCategorical(logits, mask=mask)
    return dist.log_prob(action), dist.entropy(), dist.probs


class Score(nn.Module):
    forward = staticmethod(score)


def scored(rows):
    return torch.randn(rows, N), inputs(rows, torch.int8)[1], torch.ones(rows, dtype=torch.int64)


@pytest.mark.parametrize(
    ("trace", "rows"),
    [
        (make_fx(score), 5),
        (make_fx(score, tracing_mode="fake"), 5),
        (make_fx(score, tracing_mode="symbolic"), N),
        (lambda *x: torch.jit.trace(score, x), N),
        (
            lambda *x: torch.export.export(
                Score(), x, dynamic_shapes=[{0: torch.export.Dim.AUTO}] * 3
            ).module(),
            N,
        ),
    ],
    ids=["real", "fake", "symbolic", "jit", "export"],
)
def test_a_trace_of_log_prob_freezes_no_value(trace, rows):
    traced, (logits, mask, action) = trace(*scored(5)), scored(rows)
    assert_close(traced(logits, mask, action), score(logits, mask, action))
    mask[0, 0], action[1] = 2, N
    assert traced(logits, mask, action)[0].isnan().tolist() == [True, True] + [False] * (rows - 2)


def test_fake_tensors():
    with FakeTensorMode():
        found = score(
            torch.empty(5, N), torch.empty(5, N, dtype=torch.int8), torch.empty(5, dtype=torch.int64)
        )
    assert [x.shape for x in found] == [(5,), (5,), (5, N)]


class Listed(MaskedLinear):
    def forward(self, observation, legal):
        dist = MaskedCategorical(super().forward(observation, indices=legal), indices=legal, padding_value=-1)
        return dist.mode, dist.log_prob(dist.mode)


@pytest.mark.slow
@pytest.mark.parametrize("exporter", EXPORTERS)
@torch.no_grad()
def test_a_list_of_legal_actions_and_logits_of_nan(tmp_path, exporter):
    policy, legal = Listed(FEATURES, N).eval(), torch.tensor([[-1, 4, 2, 4]]).repeat(N, 1)
    run = EXPORTERS[exporter](policy, (torch.randn(5, FEATURES), legal[:5].clone()), tmp_path)
    observation = torch.randn(N, FEATURES)
    observation[0] = torch.nan
    action, log_prob = run(observation, legal)
    assert set(action.tolist()) <= {2, 4}
    assert_close((action, log_prob), policy(observation, legal), equal_nan=True)


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = Game().actor().select_out_keys(*HEADS)

    def forward(self, observation, mask):
        return self.actor(observation=observation, kinds=mask[:, 0], targets=mask)


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["export", "onnx"])
@torch.no_grad()
def test_an_exported_masked_composite(tmp_path, exporter):
    def example(rows):
        return torch.randn(rows, 3), legal_rows((rows, 3), [3])[0]

    policy = Structured().eval()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        run = EXPORTERS[exporter](policy, example(5), tmp_path)
        for given in map(example, (1, 3, 200)):
            assert_close(tuple(run(*given)), policy(*given))

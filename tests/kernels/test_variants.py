"""Each tile of the Triton kernels, on aligned tables and on others."""

import importlib.util
from math import inf

import pytest
import torch
from torch.testing import assert_close

from torchrl_shapes import kernels
from torchrl_shapes.kernels import backends

from . import flat
from .cases import assert_matches_oracle, expected, simple
from .test_dense import assert_kl, assert_softmax

if not importlib.util.find_spec("triton"):
    pytest.skip("needs Triton", allow_module_level=True)

from torchrl_shapes.kernels.cuda import tiles


def variant(nvec):
    heads = tiles.plan(nvec)
    return heads.tile, tiles.alignment(heads, [torch.empty(1, sum(nvec))]), heads.widest <= heads.tile.cols


def test_the_list_of_variants_is_complete():
    widths = [*range(1, 2100), 8192, 8193, 16384, 16385, 16388, 50257, 131072]
    shapes = [nvec for n in widths for nvec in ((n,), (3, n), (4, n), (n,) * 70, (*[2] * 70, n))]
    assert set(map(variant, shapes)) == set(map(variant, tiles.variants(None)))
    assert all(variant(nvec) in map(variant, tiles.variants(nvec)) for nvec in shapes[::7])


def laid_out(x, offset, padding):
    """A copy of `x` that starts `offset` slots into its memory, with `padding` slots after each row."""
    memory = x.new_ones(offset + len(x) * (x.shape[1] + padding))
    return memory[offset:].view(len(x), -1)[:, : x.shape[1]].copy_(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("nvec", [(1024,), (1028,), (1022,), (1022, 1026), (512, 1024)])
def test_wide_loads_are_chosen_only_where_every_head_of_every_row_is_aligned(dtype, nvec):
    """The interpreter cannot show a misaligned load, so this looks at the addresses."""
    logits, mask = simple(3, nvec, dtype=dtype)[:2]
    layouts = [(offset, padding) for offset in (0, 1, 4, 16) for padding in (0, 1, 4, 8)]
    for first in layouts:
        for second in layouts:
            tables = [laid_out(logits, *first), laid_out(mask, *second)]
            slots = tiles.alignment(tiles.plan(nvec), tables)
            for table in tables:
                heads = [head for row in table for head in row.split(nvec)]
                assert not any(x.data_ptr() % (slots * x.itemsize) or len(x) % slots for x in heads)
    assert (tiles.alignment(tiles.plan(nvec), [logits, mask]) > 1) == (nvec[0] * dtype.itemsize % 16 == 0)


@pytest.mark.parametrize(("offset", "padding"), [(0, 0), (1, 0), (0, 1), (16, 4)])
def test_slices_of_a_wide_table(device, offset, padding):
    case = simple(3, (304, 400), device)
    assert_matches_oracle(case._replace(logits=laid_out(case.logits, offset, padding)))
    assert_matches_oracle(case._replace(mask=laid_out(case.mask, offset, padding)))


@pytest.mark.parametrize("nvec", tiles.variants(None), ids=lambda nvec: f"{len(nvec)}x{max(nvec)}")
def test_each_variant_equals_the_oracle(fused, nvec):
    with kernels.use_backend(fused[0]):
        case = simple(3, nvec, fused[1])
        case = case._replace(logits=case.logits / 8)
        assert_matches_oracle(case)
        assert_softmax(case, None)
        assert_kl(case)
        action, log_prob = flat.sample(case.logits, case.mask, 1, nvec, 1)
    assert log_prob.isfinite().all()
    assert_close(log_prob[0].cpu(), expected(case._replace(action=action[0]), case.logits)[0].float())


@pytest.mark.parametrize("n", [7, 20, 304, 2100, 16393])
def test_a_tiny_probability_gets_its_share_of_the_noise(fused, n):
    """A light slot before, between and after two heavy ones. Bisection finds the noise at which each ends."""
    name, device = fused
    if name != "triton":
        pytest.skip("tests the search of the Triton sampler")
    slots, logits = torch.tensor([0, 1, n // 2, n - 2, n - 1]), torch.full((1, n), -inf)
    logits[0, slots] = torch.tensor([-23, 0.3, -24, -0.4, -25])
    given = kernels.Operands(logits.to(device), torch.ones(1, n, dtype=torch.bool, device=device), 1, (n,))
    ends = torch.zeros(4, dtype=torch.float64)
    for bit in range(1, 49):
        noise = ends + 2.0**-bit
        action = backends.load(name).sample(given, noise.reshape(4, 1, 1).to(device))[0].cpu().flatten()
        assert torch.isin(action, slots).all()
        ends = torch.where(action <= slots[:4], noise, ends)
    shares = ends.diff(prepend=ends.new_zeros(1), append=ends.new_ones(1))
    assert_close(shares, logits[0, slots].double().softmax(0), rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    ("rows", "nvec", "forward", "backward"),
    [(8, (131072,), 4096, 65536), (24, (6, 4, 4, 4, 4, 7, 49) * 256, 12288, 65536), (4096, (7,), 8192, 8192)],
)
def test_few_long_rows_get_many_threads(rows, nvec, forward, backward):
    heads = tiles.plan(nvec)
    for is_split, least in (False, forward), (True, backward):
        assert (
            torch.Size(tiles.grid(heads, len(nvec), rows, is_split)).numel() * 32 * heads.tile.warps >= least
        )

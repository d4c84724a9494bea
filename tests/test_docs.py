"""The docs' code runs, their links lead somewhere, and they name what the package has."""

import doctest
import inspect
import pickletools
import re
import zipfile
from pathlib import Path

import pytest
import torch

import torchrl_shapes

from . import pretrained
from .checked import checking

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "notebooks/README.md",
    ROOT / "examples/README.md",
    *sorted(ROOT.glob("docs/*.md")),
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def same_threads_afterwards():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def with_code(page):
    return pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * bool(pretrained.names(page)))


@pytest.mark.parametrize("page", [with_code(page) for page in PAGES if blocks(page, "python")])
@pytest.mark.filterwarnings("ignore:PPOTrainer is an experimental", "ignore:.*hook stage will be replaced")
def test_the_code_runs_and_passes_check(page):
    pretrained.fetch(page)
    with checking() as reports:
        exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})
    assert [report for report in reports if not report.ok] == []
    assert reports or not re.search(r"(?m)\bloss\(", "".join(blocks(page, "python")))


@pytest.mark.parametrize("name", torchrl_shapes.__all__)
def test_the_docstrings_example_runs(name):
    thing = getattr(torchrl_shapes, name)
    names = vars(inspect.getmodule(inspect.unwrap(thing))).copy()
    example = doctest.DocTestParser().get_doctest(thing.__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_the_two_line_fix_runs():
    from torchrl.modules import ProbabilisticActor
    from torchrl.objectives import ClipPPOLoss

    from .objectives.test_layouts import contract_case

    case, batch = contract_case()
    names = {"net": case.net(4, "logits", {}), "critic": case.net(1, "state_value", {})}
    names |= {"ProbabilisticActor": ProbabilisticActor, "ClipPPOLoss": ClipPPOLoss}
    exec(re.sub(r"(?m)^..", "", blocks(PAGES[0], "diff")[0]), names)
    assert names["loss"](batch)["loss_objective"].isfinite()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or re.search(rf"# {anchor.replace('-', ' ')}\??\n", target.read_text().lower())


def test_every_page_and_public_name_is_listed():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[3:])
    api = (ROOT / "docs/api.md").read_text()
    # The site's API reference has one entry for each of these rows.
    assert sorted(re.findall(r"(?m)^\| `(\w+)`", api)) == sorted(torchrl_shapes.__all__)


def test_the_table_of_pickles_has_every_name_that_they_hold(tmp_path):
    from .released import store

    torch.save(store.make_things(store.make_batch()), tmp_path / "things.pt")
    table = (ROOT / "docs/architecture.md").read_text().split("## What pickles name")[1].split("\n## ")[0]
    rows = [re.findall("`(.*?)`", row) for row in table.splitlines() if row.startswith("| `")]
    listed = {f"torchrl_shapes.{module} {name}" for module, *names in rows for name in names}
    for path in [tmp_path / "things.pt", *ROOT.glob("tests/released/*/things.pt")]:
        with zipfile.ZipFile(path) as archive:
            operations = pickletools.genops(archive.read("things/data.pkl"))
        named = {arg for op, arg, _ in operations if op.name == "GLOBAL" and arg.startswith("torchrl_shapes")}
        assert named and named <= listed


def test_the_table_of_errors_quotes_real_messages():
    source = "".join(path.read_text() for path in ROOT.glob("torchrl_shapes/**/*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)
    table = (ROOT / "docs/errors.md").read_text().split("## From this library")[1]
    quoted = [text for row in table.splitlines() if row for text in re.findall("`(.*?)`", row.split("|")[1])]
    assert quoted and [text for text in quoted if text not in source] == []

"""The docs' code runs, their links lead somewhere, and they name what the package has."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import torchrl_shapes

from .checked import checking

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "notebooks/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem
)
def test_the_code_runs_and_passes_check(page):
    with checking() as reports:
        exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})
    assert [report for report in reports if not report.ok] == []
    assert reports or not re.search(r"(?m)\bloss\(", "".join(blocks(page, "python")))


@pytest.mark.parametrize(
    "thing",
    [x for x in map(vars(torchrl_shapes).get, torchrl_shapes.__all__) if ">>>" in (x.__doc__ or "")],
    ids=lambda thing: thing.__name__,
)
def test_the_docstrings_example_runs(thing):
    names = vars(inspect.getmodule(inspect.unwrap(thing))).copy()
    example = doctest.DocTestParser().get_doctest(thing.__doc__, names, thing.__name__, None, None)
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
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower()


def test_every_page_and_public_name_is_listed():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[2:])
    api = (ROOT / "docs/api.md").read_text()
    assert [name for name in torchrl_shapes.__all__ if not re.search(rf"`{name}[(`]", api)] == []


def test_the_table_of_errors_quotes_real_messages():
    source = "".join(path.read_text() for path in ROOT.glob("torchrl_shapes/**/*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)
    table = (ROOT / "docs/errors.md").read_text().split("## From this library")[1]
    quoted = [text for row in table.splitlines() if row for text in re.findall("`(.*?)`", row.split("|")[1])]
    assert quoted and [text for text in quoted if text not in source] == []

"""Every notebook runs from top to bottom. Each asserts its own claim."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from . import pretrained

FOLDER = Path(__file__).parents[1] / "notebooks"
each_notebook = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)

# Run before each notebook: `check` must find no fault in the first batch of any run with a wrapped loss.
WITH_CHECKS = """
import torchrl_shapes.demo
from torchrl_shapes.objectives.subclass import Wrapped

def checked_train(env, policy, loss, prepare, *, train=torchrl_shapes.demo.train, **options):
    unchecked = [loss] if isinstance(loss, Wrapped) else []

    def prepare_and_check(batch):
        rows = prepare(batch)
        if unchecked:
            torchrl_shapes.check(rows, unchecked.pop(), env).raise_if_failed()
        return rows

    return train(env, policy, loss, prepare_and_check, **options)

torchrl_shapes.demo.train = checked_train
"""


# Run after the notebooks that have no loss module.
LAST_CHECKS = {
    "04_vtrace": "torchrl_shapes.check(vtrace(batch), env=vector_env(Corridor, 1, 0)).raise_if_failed()",
    "06_learning_from_search": """
batch = dict(zip(("board", "mask", "target"), map(torch.stack, zip(*positions))))
torchrl_shapes.check(
    batch, lambda x: masked_cross_entropy(policy(x["board"], x["mask"]), x["mask"], x["target"]).mean()
).raise_if_failed()
""",
}


@pytest.mark.slow
@each_notebook
def test_it_runs(path, monkeypatch):
    pretrained.fetch(path)
    monkeypatch.setenv("SHORT_NOTEBOOKS", "1")
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(WITH_CHECKS))
    notebook.cells.append(nbformat.v4.new_code_cell(LAST_CHECKS.get(path.stem, "")))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": FOLDER}}).execute()


@each_notebook
def test_it_is_indexed_and_stored_with_clean_outputs(path):
    assert f"({path.name})" in (FOLDER / "README.md").read_text()
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs
    for output in outputs:
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        assert not re.search(r"site-packages|/(home|tmp|Users|work)/", output.get("text", ""))

"""MkDocs hooks that add the README, the notebooks and the API reference to the site.

Pages link to each other by their paths in the repository, so that they work on GitHub. `relink` turns those
paths into the site's.
"""

import json
import posixpath
import re
from html import escape
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]

# The files outside docs/ that become pages: the path in the repository, and the path in the site.
PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "notebooks/README.md": "notebooks/index.md",
    "notebooks/common.py": "source/common.md",
    "benchmarks/results/cpu.md": "source/results-cpu.md",
    "benchmarks/results/cuda_code.md": "source/results-cuda-code.md",
    "examples/README.md": "examples.md",
    "examples/hydra/masked_ppo.yaml": "source/hydra-config.md",
    "examples/hydra/train.py": "source/hydra-train.md",
    "torchrl_shapes/demo.py": "source/demo.md",
} | {f"notebooks/{path.name}": f"notebooks/{path.stem}.md" for path in ROOT.glob("notebooks/*.ipynb")}
PAGES |= {f"examples/{path.name}": f"source/{path.stem}.md" for path in ROOT.glob("examples/*.py")}
ORIGINS = {page: origin for origin, page in PAGES.items()}


def on_files(files, config):
    for origin, page in PAGES.items():
        files.append(File.generated(config, page, content=as_markdown(ROOT / origin)))
    files.append(File.generated(config, "reference.md", content=reference()))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "api.md":  # Link each name to its docstring.
        markdown = re.sub(r"(?m)^\| `(\w+)`", r"| [`\1`][torchrl_shapes.\1]", markdown)
    return relink(markdown, page.file.src_uri)


def relink(markdown, page):
    folder = posixpath.dirname(ORIGINS.get(page, f"docs/{page}"))

    def replace(match):
        if match["path"] is None:  # a block of code
            return match[0]
        target = posixpath.normpath(posixpath.join(folder, match["path"]))
        target = PAGES.get(target, target.removeprefix("docs/"))
        return "](" + posixpath.relpath(target, posixpath.dirname(page) or ".")

    return re.sub(r"(?s)```.*?```|\]\((?!\w+:)(?P<path>[^)#]+)", replace, markdown)


def reference():
    """The docstring of each name in the tables of api.md, under the same headings."""
    parts = ["# API reference", "Import all of these from `torchrl_shapes`."]
    for heading, name in re.findall(r"(?m)^(## .*)|^\| `(\w+)`", (ROOT / "docs/api.md").read_text("utf-8")):
        parts.append(heading or f"::: torchrl_shapes.{name}")
    return "\n\n".join(parts)


class Docstrings(griffe.Extension):
    """Griffe shows `>>>` lines as code only under "Examples:", and knows no Sphinx roles such as `:func:`."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
            obj.docstring.value = re.sub(r":(func|class|meth|attr):(?=`)", "", text)


def as_markdown(path):
    text = path.read_text("utf-8")
    if path.suffix in (".py", ".yaml"):
        return f"# {path.name}\n\n```{path.suffix[1:]}\n{text}```"
    if path.suffix == ".ipynb":
        return "\n\n".join(part for cell in json.loads(text)["cells"] for part in cell_parts(cell))
    return text


def cell_parts(cell):
    """A notebook's cell and its stored outputs. Nothing is run."""
    source = "".join(cell["source"])
    yield f"```python\n{source}\n```" if cell["cell_type"] == "code" else source
    for output in cell.get("outputs", ()):
        data = output.get("data") or {"text/plain": output["text"]}
        if "image/png" in data:
            png = "".join(data["image/png"]).replace("\n", "")
            yield f"![The plot that this cell draws](data:image/png;base64,{png})"
        else:
            yield f'<pre class="output"><code>{escape("".join(data["text/plain"]))}</code></pre>'

"""The documentation: its code runs, its links lead somewhere, and its reference is complete."""

import inspect
import re

import nbclient
import nbformat
import pytest

import maxengine
from helpers import DATA, TESTS, run_python
from maxengine import callbacks, post_training, pretrained, tune
from tiny import SMOLLM2, shallow_smollm2

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(code_of, PAGES[1:])), ids=lambda page: page.stem)
def test_the_code_of_a_page_runs_as_one_script(tmp_path, page):
    """`.ci/run` runs the README's, with an installed wheel."""
    code = code_of(page)
    if SMOLLM2 in code:
        code = code.replace(SMOLLM2, str(shallow_smollm2(tmp_path / "smollm2")))
    code = code.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(DATA / "images" / "gemma4"))
    (script := tmp_path / "page.py").write_text(f"{code}\nprint('The end.')\n")
    assert run_python(script, cwd=tmp_path).endswith("The end.\n")


@pytest.mark.slow
def test_xla_knows_the_flags_for_determinism_and_they_keep_cublas(monkeypatch):
    [flags] = re.findall(r'XLA_FLAGS="(.*)"', (ROOT / "docs" / "accelerators.md").read_text())
    assert "--xla_gpu_enable_triton_gemm=false" in flags.split()
    monkeypatch.setenv("XLA_FLAGS", flags)  # XLA ends the process on a flag that it does not know.
    assert run_python("-c", "import jax; print(jax.numpy.ones(2).sum())") == "2.0\n"


def outline(notebook):
    """Returns each cell's count and the words that it showed. Numbers differ between versions."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    texts = (
        "".join(x.get("text", "") + x.get("data", {}).get("text/plain", "") for x in cell.outputs)
        for cell in cells
    )
    words = [re.findall(r"\b(?:Skipped|Resumed|Rolled|History|Engine|Figure)\b", x) for x in texts]
    return [cell.execution_count for cell in cells], words


@pytest.mark.slow
def test_the_tour_runs_and_prints_what_is_stored(monkeypatch, tmp_path):
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.chdir(tmp_path)
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    stored = outline(notebook)
    nbclient.execute(notebook, timeout=300, extra_arguments=["--ip=127.0.0.1"])
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert sum("image/png" in data for data in shown) == 1
    assert any("997 applied, 3 skipped" in data.get("text/html", "") for data in shown)
    assert "Rolled back to step 1000" in nbformat.writes(notebook)

    assert outline(notebook) == stored


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def is_method(fn):
    return "." in fn.__qualname__


def test_the_reference_has_the_true_defaults():
    page, checked = (ROOT / "docs" / "api.md").read_text(), 0
    owners = maxengine, callbacks, post_training, pretrained, maxengine.Engine
    for name, listed in re.findall(r"(?:^\| `|^)(\w+)\(([^`]*?)\)(?:`|$)", page, re.M):
        for fn in filter(None, (getattr(owner, name, None) for owner in owners)):
            parameters = inspect.signature(fn.__init__ if name == "Engine" else fn).parameters
            given = dict(re.findall(r"(\w+)=(None|True|False|[\d.]+|\"[^\"]*\")", listed))
            if given and not (name in ("save", "restore") and is_method(fn) == ("node" in listed)):
                assert given.keys() <= parameters.keys(), name
                true = {key: repr(parameters[key].default).replace("'", '"') for key in given}
                true = {key: x.replace("Ellipsis", "...") for key, x in true.items()}
                assert given == true, name
                checked += 1
    assert checked > 25


def test_the_reference_has_a_row_for_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", page, re.M))
    rows = {"Engine", *re.findall(r"`(\w+)[`(]", first_cells)}
    names = [*maxengine.__all__, *callbacks.__all__, *post_training.__all__, *pretrained.__all__]
    names += tune.__all__
    names += [name for name in dir(maxengine.Engine) if not name.startswith("_")]
    names += inspect.signature(maxengine.Engine.__init__).parameters.keys() - {"self"}
    assert [name for name in names if name not in rows] == []
    for name, method in inspect.getmembers(maxengine.Engine, inspect.isfunction):
        if not name.startswith("_"):
            [row] = re.findall(rf"^\| `{name}\((.*?)\)` \|", page.split("## Values")[0], re.M)
            listed = re.findall(r"(?:^|, )(\w+)", row)
            assert listed == list(inspect.signature(method).parameters)[1:], name

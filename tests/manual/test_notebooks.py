"""The notebooks and the short examples run, in this process so as to compile once."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
EXAMPLES = ["demo", "theory_and_simulation", "beta_similarity_map", "own_experiment"]


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_clean_and_draws(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    namespace = {}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            assert not cell.outputs, "Store notebooks without their outputs."
            exec(compile(cell.source, f"{path.name}, {cell.id}", "exec"), namespace)
    assert plt.get_fignums()
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_saves_a_picture(name, tmp_path):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert len(list(tmp_path.glob("output/*.png"))) == 1

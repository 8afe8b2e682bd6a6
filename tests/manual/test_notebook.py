"""tour.ipynb, from its first cell to its last in a real kernel."""

import re

import nbformat
from helpers import ROOT
from nbclient import NotebookClient


def test_the_tour_is_stored_with_its_outputs_and_shows_what_it_says():
    notebook = nbformat.read(ROOT / "tour.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert cells[-1].outputs and (ROOT / "tour.ipynb").stat().st_size < 150_000

    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": ROOT}}).execute()
    shown = [kind for cell in cells for output in cell.outputs for kind in output.get("data", {})]
    assert [kind for kind in shown if "image" in kind] == ["image/png", "image/gif", "image/png"]
    printed = "".join(output.text for output in cells[-1].outputs)
    scores = re.findall(r"(\S+) in training, (\S+) when greedy", printed)
    usual, changed = ([float(score) for score in pair] for pair in scores)
    assert min(usual) > 7 and abs(changed[0]) < 2 and changed[1] > 7

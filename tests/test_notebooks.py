"""The notebooks as they are stored. `make notebooks` executes them."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))


@pytest.fixture(params=NOTEBOOKS, ids=lambda path: path.stem)
def path(request):
    return request.param


def cells(path, kind):
    return [c for c in json.loads(path.read_text("utf-8"))["cells"] if c["cell_type"] == kind]


def outputs(path):
    return [output for cell in cells(path, "code") for output in cell["outputs"]]


def test_it_was_run_once_from_the_top(path):
    counts = [cell["execution_count"] for cell in cells(path, "code")]
    assert counts == list(range(1, len(counts) + 1))


def test_it_has_pictures_and_stays_small(path):
    assert any("image/png" in output.get("data", ()) for output in outputs(path))
    assert path.stat().st_size < 300_000


def test_outputs_hold_no_errors_warnings_or_local_paths(path):
    for output in outputs(path):
        assert output["output_type"] != "error" and output.get("name") != "stderr"
        text = "".join(output.get("text") or output["data"]["text/plain"])
        assert not re.search(r"/[\w.-]+/[\w.-]+", text)


def test_links_lead_somewhere(path):
    for cell in cells(path, "markdown"):
        for file in re.findall(r"\]\((?!\w+:)([^)#]+)", "".join(cell["source"])):
            assert (path.parent / file).exists(), file

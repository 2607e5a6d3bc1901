"""No stored result outlives the code that it measured."""

import importlib.util

import pytest

from benchmarks import demo
from benchmarks.__main__ import runner
from benchmarks.pretrained import measure as pretrained
from benchmarks.runner import RESULTS, read, same_signature
from benchmarks.untuned import measure as untuned


@pytest.mark.parametrize("study", ["classification", "logistic", "continual", "merging"])
def test_stored_runs_have_the_signature_of_todays_code(study):
    path, _, signature = runner(study)
    outdated = set()
    for row in read(path):
        problem, method, split = (row["run"][name] for name in ("problem", "method", "split"))
        can_run = method != "evon" or importlib.util.find_spec("blrax")
        if can_run and not same_signature(row["signature"], signature(problem, method, split)):
            outdated.add(method)
    assert not outdated, (
        f"The numbers of {sorted(outdated)} have changed. Run `python -m benchmarks` and put its "
        f"tables in the docs, or delete those runs from {path.name} and drop their figures."
    )


@pytest.mark.parametrize(
    ("name", "study"), [("untuned", untuned), ("pretrained", pretrained), ("demo", demo)]
)
def test_the_other_studies_have_the_signature_of_todays_code(name, study):
    rows = read(RESULTS / f"{name}.jsonl")
    assert rows
    for row in rows:
        current = study.signature(*(row["run"][key] for key in ("problem", "method", "split")))
        assert same_signature(row["signature"], current), f"Run benchmarks.{name} again."

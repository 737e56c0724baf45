"""benchmarks/replicas.py runs, and refuses Contexts that differ. No test looks at a speed."""

import pytest

import replicas
from cases import NAME
from harness import REFERENCE, external, points
from openmmtorchop import register, unregister


@pytest.mark.models
@pytest.mark.parametrize("platform", ["CPU", pytest.param("CUDA", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("key", ["ani", "exchange", "interpolation"])
def test_a_row_gives_its_table(key, platform):
    sizes = "--contexts 2 --windows 2 --box-size 2 --steps 1 --rounds 1"
    if key == "ani":
        # As another row in this process leaves it.
        register(NAME, lambda positions: positions.sum(), replace=True)
    table = replicas.measure(key, replicas.parse_options([*sizes.split(), "--platform", platform]))
    if key == "ani":
        unregister(NAME)
    times = [float(line.split("|")[2].replace(",", "")) for line in table.splitlines()[2:]]
    assert len(times) == (4 if key == "ani" else 3)
    assert min(times) > 0


def test_forces_that_differ_fail_the_row():
    first, second = (REFERENCE.evaluating(external(f"{k}*x^2", 2), points(2)) for k in (1, 1.01))
    with pytest.raises(RuntimeError, match=r"differ by 9\.9e-03"):
        replicas.check_forces(first, second)


def test_targets_are_met_or_missed():
    bounds = [(3.3, 3.2), (3.1, 3.2), (1.2, 1.3, True), (1.4, 1.3, True)]
    assert [replicas.judged(*each)["verdict"] for each in bounds] == ["met", "missed"] * 2

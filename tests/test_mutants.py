import pytest

from tests import mutants


@pytest.mark.parametrize("name", mutants.RIGHT)
def test_mutant_is_right_at_every_length(name):
    assert mutants.outcome(name, seed=0) == "right"


@pytest.mark.parametrize("name", mutants.LIMITED)
def test_mutant_is_right_up_to_its_limit(name):
    assert mutants.outcome(name, seed=0) == "limited"


@pytest.mark.parametrize("name", mutants.REFUSED)
def test_mutant_is_refused(name):
    assert mutants.outcome(name, seed=0) == "refused"

import json

import jax
import pytest

from tests.data.generate import FOLDER, GENERATORS, generate


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", GENERATORS)
def test_the_stored_answers_are_those_that_the_generator_computes(name):
    stored, computed = (json.loads(x) for x in ((FOLDER / name).read_text(), generate(name)))
    assert jax.tree.structure(stored) == jax.tree.structure(computed)
    assert jax.tree.leaves(stored) == pytest.approx(jax.tree.leaves(computed), rel=1e-11, abs=0)

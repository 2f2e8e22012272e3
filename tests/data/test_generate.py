import json
import math

import jax
import pytest

from tests.data.generate import FOLDER, GENERATORS, generate


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", GENERATORS)
def test_the_stored_answers_are_those_that_the_generator_computes(name):
    stored, computed = (json.loads(x) for x in ((FOLDER / name).read_text(), generate(name)))
    assert jax.tree.structure(stored) == jax.tree.structure(computed)
    for old, new in zip(jax.tree.leaves(stored), jax.tree.leaves(computed), strict=True):
        assert old == new or math.isclose(old, new, rel_tol=1e-11)

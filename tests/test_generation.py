import json

import pytest

from raybatch.config.schema import Generation


@pytest.mark.parametrize(
    ("given", "written"), [("2", "2"), (2, "2"), ("2.0", "2.0"), (2.0, "2.0"), ("long", '"long"')]
)
def test_a_setting_reaches_the_stores_fingerprints_as_it_was_given(given, written):
    found = json.dumps(Generation(length_penalty=given).for_transformers())
    assert found == f'{{"max_new_tokens": 64, "length_penalty": {written}, "num_beams": 4}}'

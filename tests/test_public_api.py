"""Programs written against a release must keep working, so a change of the API has to be made on purpose."""

from pathlib import Path

from tests.public_api import facts


def test_the_api_is_as_recorded():
    recorded, current = set(Path(__file__).with_name("public-api.txt").read_text().splitlines()), set(facts())
    assert not recorded - current, "These are gone or changed. A signature may only gain optional arguments at its end."
    assert not current - recorded, "Record these: python -m tests.public_api > tests/public-api.txt"

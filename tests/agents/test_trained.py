"""What must hold for every built-in agent, checked on the runs that the whole suite shares."""

import pytest

from tests.support.trained import JOBS

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", [name for name in JOBS if " on " not in name])]


def test_resumes_exactly(trained, name):
    trained(name).assert_resumes_exactly()

"""What must hold for every built-in agent, checked on the runs that the whole suite shares."""

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["ppo", "pqn", "dqn", "tqc", "td3", "crossq", "muzero", "tdmpc2"])
def test_resumes_exactly(trained, name):
    trained(name).assert_resumes_exactly()

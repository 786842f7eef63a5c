import pytest


@pytest.fixture(params=["inline", pytest.param("real", marks=[pytest.mark.long, pytest.mark.xdist_group("ray")])])
def either_ray(request, monkeypatch):
    """Searches run on `InlineRay`, and in `make test-long` on a real one. Gives what wraps a job for `launch`."""
    from tests.tuning import inline_ray

    if request.param == "real":
        request.getfixturevalue("local_ray")
        return lambda job: job
    inline_ray.install(monkeypatch)
    return inline_ray.WithInlineRay

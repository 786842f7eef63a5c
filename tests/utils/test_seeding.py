import random

from parmod.utils.seeding import GlobalStream


def draws(source):
    """An odd number of Gaussians leaves one in store, and 700 words make the twister refill."""
    return source.gauss(0, 1), source.getrandbits(32 * 700), source.random()


def test_streams_that_take_turns_draw_what_generators_of_their_own_would():
    random.seed(0)
    outer, inner, twins = GlobalStream(1), GlobalStream(2), [random.Random(seed) for seed in range(3)]
    for _ in range(3):
        with outer:
            assert draws(random) == draws(twins[1])
            with inner:
                assert draws(random) == draws(twins[2])
            assert draws(random) == draws(twins[1])
        assert draws(random) == draws(twins[0])
        state, inner = inner.get_state(), GlobalStream(9)
        inner.set_state(state)

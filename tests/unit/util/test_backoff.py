from podgc.util.backoff import JITTER, Backoff


def test_delay_doubles_up_to_the_maximum():
    backoff = Backoff(5, 30)
    for expected in [5, 10, 20, *[30] * 2000]:
        assert expected <= backoff.get_next_delay() <= expected * (1 + JITTER)


def test_reset_restores_the_initial_delay():
    backoff = Backoff(1, 60)
    backoff.get_next_delay()
    backoff.get_next_delay()
    assert backoff.failure_count == 2
    backoff.reset()
    assert backoff.failure_count == 0
    assert 1 <= backoff.get_next_delay() <= 1 + JITTER

from colibri_jax.serve.turns import Turns


class Worker:
    """A scheduler whose steps take a set time, by a clock that is the sum of all steps."""

    def __init__(self, step_s):
        self.step_s, self.spent_s, self.has_work = step_s, 0, True

    def step(self):
        self.spent_s += self.step_s


def test_models_share_the_time_equally_and_being_idle_saves_up_nothing():
    chat, bulk = Worker(1), Worker(20)
    turns = Turns([chat, bulk], clock=lambda: chat.spent_s + bulk.spent_s)
    bulk.has_work = False
    for _ in range(500):
        assert turns.step()
    bulk.has_work = True
    for _ in range(200):
        turns.step()
        assert abs(chat.spent_s - 500 - bulk.spent_s) <= bulk.step_s
    chat.has_work = bulk.has_work = False
    assert not turns.step()

import pytest

from mtgraph.runs.progress import Progress, StepSums


def test_a_slow_first_evaluation_does_not_count_as_the_pace_of_the_first_steps():
    for step in 1, 20, 499:
        progress = Progress(step=step, seconds=600 + 3 * step, total=StepSums(seconds=3 * step))
        assert progress.pace(eval_every=500) == pytest.approx(3 + 600 / 500)

"""The dispatcher, between a real engine's events and a job."""

import asyncio
from unittest.mock import Mock

import pytest
from support import greedy, load

from octavo.server import limits
from octavo.server.dispatch import Dispatcher, Job
from octavo.server.metrics import Metrics
from octavo.spec.errors import RequestError


@pytest.mark.parametrize(
    ("stream", "params", "refused"),
    [
        (False, {"logprobs": 5}, True),
        (True, {"prompt_logprobs": 5}, True),
        (True, {"logprobs": 5}, False),
        (False, {}, False),
    ],
)
def test_an_answer_holds_a_bounded_number_of_logprobs(
    random_model, monkeypatch, stream, params, refused
):
    monkeypatch.setattr(limits, "HELD_LOGPROBS", 100)
    runner = load(random_model())._runner
    engine = runner.engine
    dispatcher = Dispatcher(Mock(wraps=engine), Metrics("small", runner.plan))
    job = Job([runner.accept([1] * 30, greedy(200, **params))], stream, 0.0)
    with dispatcher.running(job):
        while engine.busy:
            for event in engine.step():
                dispatcher._deliver(event, 0.0)
    if refused:
        with pytest.raises(RequestError, match="more than 100 logprobs"):
            asyncio.run(job.wait())
    assert job.replies[0].output.finished != refused

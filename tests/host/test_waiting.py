"""A wait that is far longer than usual is named, with its host. The clock is dictated."""

import socket
import time

import pytest

from helpers import make_batch, make_engine
from maxengine._sharding import processes as waiting
from maxengine._step.evidence import Report


@pytest.fixture(autouse=True)
def no_earlier_waits(monkeypatch):
    monkeypatch.setattr(waiting, "_usual", {})


def look_after(seconds):
    waiting.report_long_waits(time.monotonic() + seconds)


def test_a_stuck_loader_is_named_once(warnings_of):
    def batches():
        yield from [make_batch()] * 3
        look_after(30)
        assert not warnings_of()
        look_after(500), look_after(900)

    make_engine().fit(batches())
    [message] = warnings_of()
    assert f"on {socket.gethostname()} has waited 500 s for the data loader, which usu" in message


def test_a_step_is_named_only_when_it_takes_far_longer_than_it_usually_does(
    warnings_of, monkeypatch
):
    engine, unpack, delays = make_engine(), Report.unpack, iter([300, 2000])
    monkeypatch.setattr(Report, "unpack", lambda x: look_after(next(delays)) or unpack(x))
    waiting._usual["a training step"] = 100
    for _ in range(2):
        engine.train_step(make_batch())
        engine.wait()
    [message] = warnings_of()
    assert "has waited 2000 s for a training step" in message

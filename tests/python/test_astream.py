"""`astream`: what it yields, what ends it, and how it shares event loops."""

import asyncio
import gc
import selectors
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

import warpfuse
from tiny_models import random_model
from warpfuse import InferenceEngine, _doorbell

PROMPT = "Alan Turing theorized that computers would one day become"
ENDLESS = {"max_tokens": 8000}


@pytest.fixture(scope="module")
def gpt2(gpt2_folder, device):
    with InferenceEngine(gpt2_folder, device=device, precision="fp32", max_batch=1) as engine:
        yield engine


@pytest.fixture
def engine(tiny_llama_folder, device):
    """So quick that its tokens race the event loop."""
    with InferenceEngine(tiny_llama_folder, device=device, max_batch=4, threads=1) as loaded:
        yield loaded


def run(coroutine):
    """A lost wake-up fails the test, and does not hang it."""
    return asyncio.run(asyncio.wait_for(coroutine, 60))


@contextmanager
def occupied(engine):
    """Keeps later requests in the queue, where they get no token."""
    ahead = [engine.stream([1], **ENDLESS) for _ in range(200)]
    try:
        yield
    finally:
        ahead.clear()


async def pieces_of(stream):
    return [piece async for piece in stream]


async def tokens_of(stream):
    return [token async for event in stream.events() for token in event.token_ids]


async def started(coroutine):
    """A task that has run up to its first wait."""
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


def threads():
    return len(list(Path("/proc/self/task").iterdir()))


def doorbells():
    count = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # the listing's own
            count += "eventfd" in str(descriptor.readlink())
    return count


def test_pieces_join_to_the_text(gpt2):
    async def main():
        async with gpt2.astream(PROMPT, max_tokens=8, stop="machines on") as stream:
            pieces = await pieces_of(stream)
        assert pieces == [" the", " most", " powerful", " "]
        assert (await stream.completion).finish_reason == "stop"
        assert await pieces_of(stream) == []
        # A face takes two tokens, so the limit cuts the second one in half.
        assert await pieces_of(gpt2.astream("🙂🙂🙂🙂🙂🙂", max_tokens=3)) == ["🙂", "\ufffd"]

    run(main())


def test_events_are_those_of_a_stream_while_another_task_awaits_the_end(engine):
    options = {"max_tokens": 50, "logprobs": 2, "temperature": 1, "seed": 3}

    async def main():
        stream = engine.astream([1], **options)
        end = await started(stream.completion)
        return [event async for event in stream.events()], await end

    events, completion = run(main())
    assert events == list(engine.stream([1], **options).events())
    assert completion.logprobs == [event.logprobs[0] for event in events]


def test_hundreds_of_streams_share_one_descriptor_and_no_thread(engine):
    async def main():
        doorbells_before, threads_before = doorbells(), threads()
        with occupied(engine):
            streams = [engine.astream([token], max_tokens=4) for token in range(256)]
            tasks = [await started(tokens_of(stream)) for stream in streams]
            assert doorbells() == doorbells_before + 1
            assert threads() <= threads_before
        return await asyncio.gather(*tasks)

    expected = engine.complete([[token] for token in range(256)], max_tokens=4)
    assert run(main()) == [completion.token_ids for completion in expected]


def test_a_waiting_stream_leaves_the_loop_asleep(engine):
    class Selector(selectors.DefaultSelector):
        """Reports that the loop has gone to sleep with no timer set and nothing to read."""

        def select(self, timeout=None):
            if timeout is None and not super().select(0):
                raise InterruptedError("asleep")
            assert next(turns, None) is not None, "the loop keeps waking"
            return super().select(0)

    turns = iter(range(10))
    with occupied(engine), closing(asyncio.SelectorEventLoop(Selector())) as loop:
        task = loop.create_task(tokens_of(engine.astream([1])))
        with pytest.raises(InterruptedError, match="asleep"):
            loop.run_until_complete(task)
        task.cancel()
        turns = iter(range(10))
        with pytest.raises(asyncio.CancelledError):
            loop.run_until_complete(task)


def test_an_end_that_comes_just_before_the_wait_is_not_missed(engine, monkeypatch):
    wait = _doorbell._Listener.wait

    def too_late(listener, request, is_ready):
        request.cancel()
        return wait(listener, request, is_ready)

    monkeypatch.setattr(_doorbell._Listener, "wait", too_late)
    with occupied(engine):
        assert run(tokens_of(engine.astream([1]))) == []


def test_loops_in_several_threads_share_an_engine(engine):
    def options(seed):
        return {"prompt": [seed], "max_tokens": 30, "temperature": 1, "seed": seed}

    async def main(seeds):
        return await asyncio.gather(*(tokens_of(engine.astream(**options(s))) for s in seeds))

    groups = [range(first, first + 3) for first in range(0, 12, 3)]
    with ThreadPoolExecutor(len(groups)) as pool:
        results = list(pool.map(lambda seeds: run(main(seeds)), groups))
    assert results == [[engine.complete(**options(s)).token_ids for s in seeds] for seeds in groups]


def test_a_second_loop_is_refused_while_the_first_is_open(engine):
    async def main():
        with occupied(engine):
            stream = engine.astream([1], max_tokens=2)
            task = await started(tokens_of(stream))
            with pytest.raises(RuntimeError, match="another event loop"):
                await asyncio.to_thread(run, tokens_of(stream))
        assert len(await task) == 2

    run(main())


@pytest.mark.parametrize("how", ["cancel", "async with", "task"])
def test_a_waiting_stream_ends_as_cancelled(engine, how):
    async def main():
        stream = engine.astream([1])
        before = doorbells()
        task = await started(pieces_of(stream))
        if how == "async with":
            async with stream:
                pass
        else:
            {"cancel": stream.cancel, "task": task.cancel}[how]()
        await asyncio.wait([task])
        assert task.cancelled() if how == "task" else task.result() == []
        assert (await stream.completion).finish_reason == "cancelled"
        assert doorbells() <= before

    with occupied(engine):
        run(main())


def test_closing_fails_a_waiting_stream_and_refuses_another(engine):
    async def main():
        task = await started(pieces_of(engine.astream([1])))
        engine.close()
        await task

    with occupied(engine), pytest.raises(warpfuse.Error, match="closed before"):
        run(main())
    with pytest.raises(warpfuse.Error, match="closed"):
        engine.astream([1])


def test_dropping_a_stream_cancels_its_request(gpt2):
    async def main():
        async for _ in gpt2.astream([13], max_tokens=1000, ignore_eos=True):
            break
        for _ in range(1000):  # minutes of work on any device, if it were left to run
            gpt2.astream([13], max_tokens=1000, ignore_eos=True)
        assert await pieces_of(gpt2.astream(PROMPT, max_tokens=1)) == [" the"]

    run(main())


def test_a_loop_that_closes_under_a_waiter_leaves_nothing_behind(engine):
    with occupied(engine):
        stream = engine.astream([1])
        before = doorbells()
        loop = asyncio.new_event_loop()
        loop.run_until_complete(started(pieces_of(stream)))
        loop.close()
        gc.collect()
        assert doorbells() == before
        assert run(stream.completion).finish_reason == "cancelled"


def test_a_failure_is_raised_to_the_reader(tmp_path, device):
    model = random_model("llama")
    model.model.norm.weight.data.fill_(float("nan"))
    model.save_pretrained(tmp_path)
    stream = InferenceEngine(tmp_path, device=device).astream([1])  # which keeps its engine alive
    for read in (pieces_of, lambda stream: stream.completion):
        with pytest.raises(warpfuse.ModelError, match="NaN"):
            run(read(stream))

"""The engine as a citizen of a Python process: imports, signals, the GIL, forks and memory."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from processes import run_python
from warpfuse import DeviceError, InferenceEngine, ModelError, _native

ENDLESS = {"max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def cpu_engine(gpt2_folder):
    """Slow enough that its calls can be caught in the act. One request keeps all others waiting."""
    with InferenceEngine(gpt2_folder, device="cpu", max_batch=1) as engine:
        yield engine


@contextmanager
def interrupted(function_name):
    """Expects a KeyboardInterrupt, which is raised the second time in a row that signal handlers
    run at one instruction of that function. A native call that ignores signals gives only one."""
    last = None

    def handler(_, frame):
        nonlocal last
        here = (frame.f_code.co_name, frame.f_lasti)
        if here == last and here[0] == function_name:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt
        last = here

    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def free_gpu_bytes(folder):
    with pytest.raises(DeviceError) as caught:
        InferenceEngine(folder, device="cuda", kv_cache_tokens=10**12)
    return int(re.search(r"(\d+) bytes \S+ GB\) are free", str(caught.value))[1])


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_import_loads_nothing_heavy_and_leaves_cuda_alone():
    output = run_python("""
        import os, sys, warpfuse
        print(sorted({"asyncio", "huggingface_hub", "numpy", "torch"} & set(sys.modules)))
        print("libcuda" in open("/proc/self/maps").read(), len(os.listdir("/proc/self/task")))
    """)
    assert output == "[]\nFalse 1\n"


def test_a_child_forked_after_import_works(gpt2_folder, device):
    source = """
        import os, sys, warpfuse
        if os.fork() == 0:
            engine = warpfuse.InferenceEngine(sys.argv[1], device=sys.argv[2])
            print(engine.generate("one, two, three,", max_tokens=1))
        else:
            sys.exit(os.wait()[1] != 0)
    """
    assert run_python(source, gpt2_folder, device) == " four\n"


def test_an_engine_that_crossed_a_fork_advises_spawn(gpt2_folder, device):
    source = """
        import os, sys, warpfuse
        engine = warpfuse.InferenceEngine(sys.argv[1], device=sys.argv[2])
        stream = engine.stream("one, two, three,", max_tokens=1)
        if os.fork() == 0:
            for call in (lambda: engine.generate("text"), lambda: next(stream)):
                try:
                    call()
                except warpfuse.Error as error:
                    print("spawn" in str(error))
        else:
            assert os.wait()[1] == 0
            print(next(stream))
    """
    assert run_python(source, gpt2_folder, device) == "True\nTrue\n four\n"


def test_an_async_stream_that_crossed_a_fork_advises_spawn(tiny_llama_folder, device):
    source = """
        import asyncio, os, sys, warpfuse
        engine = warpfuse.InferenceEngine(sys.argv[1], device=sys.argv[2], threads=1)
        stream = engine.astream([1], max_tokens=200)
        loop = asyncio.new_event_loop()
        loop.run_until_complete(anext(stream.events()))
        if os.fork() == 0:
            try:
                asyncio.run(stream.completion)
            except warpfuse.Error as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print(loop.run_until_complete(stream.completion).finish_reason)
    """
    assert run_python(source, tiny_llama_folder, device) == "True\nlength\n"


def test_python_exits_cleanly_while_daemon_threads_generate(gpt2_folder, device):
    source = """
        import sys, threading, time, warpfuse
        engine = warpfuse.InferenceEngine(sys.argv[1], device=sys.argv[2])
        def work(call):
            while True:
                call([13] * 64)
        for call in (engine.generate, engine.score, engine.detokenize):
            threading.Thread(target=work, args=[call], daemon=True).start()

        class SlowExit:  # gives the threads time to ask for the GIL of a dying interpreter
            def __del__(self, sleep=time.sleep):
                sleep(0.2)
        sys.slow_exit = SlowExit()
        print(next(engine.stream("one, two, three,")))
    """
    assert run_python(source, gpt2_folder, device) == " four\n"


def test_without_a_gpu_cuda_is_an_error_and_auto_is_the_cpu(gpt2_folder):
    source = """
        import sys, warnings, warpfuse
        warnings.simplefilter("error")
        try:
            warpfuse.InferenceEngine(sys.argv[1], device="cuda")
        except warpfuse.DeviceError as error:
            print(error)
        print(warpfuse.InferenceEngine(sys.argv[1]).info.device)
    """
    output = run_python(source, gpt2_folder, CUDA_VISIBLE_DEVICES="")
    assert re.fullmatch(r".*(driver|GPU|without CUDA).*\ncpu\n", output)


@pytest.mark.gpu
def test_auto_warns_of_a_gpu_that_it_cannot_use(gpt2_folder):
    source = """
        import sys, warnings, warpfuse
        with warnings.catch_warnings(record=True) as caught:
            engine = warpfuse.InferenceEngine(sys.argv[1])
        print(engine.info.device, [warning.category.__name__ for warning in caught])
    """
    assert run_python(source, gpt2_folder, CUDA_VISIBLE_DEVICES="99") == "cpu ['RuntimeWarning']\n"


def test_ctrl_c_interrupts_loading(gpt2_folder, device):
    with interrupted("__init__"):
        InferenceEngine(gpt2_folder, device=device)
    with InferenceEngine(gpt2_folder, device=device) as engine:
        assert engine.generate("one, two, three,", max_tokens=1) == " four"


def test_ctrl_c_cancels_every_request_of_a_call(gpt2_folder, device):
    with InferenceEngine(gpt2_folder, device=device, max_batch=1) as engine:
        with interrupted("wait_for_all"):
            engine.generate([[13]] * 1000, **ENDLESS)  # minutes of work on any device
        after = engine.stream("one, two, three,", max_tokens=1)
        deadline = threading.Timer(60, after.cancel)
        deadline.start()
        assert after.completion.text == " four"
        deadline.cancel()


def test_ctrl_c_cancels_a_stream(cpu_engine):
    with cpu_engine.stream([13], **ENDLESS):
        stream = cpu_engine.stream([13])
        with interrupted("_wait"):
            list(stream)
    assert stream.completion.finish_reason == "cancelled"


def test_ctrl_c_cancels_an_async_stream(tiny_llama_folder, device):
    source = """
        import asyncio, signal, sys, warpfuse
        signal.signal(signal.SIGINT, signal.default_int_handler)
        engine = warpfuse.InferenceEngine(sys.argv[1], device=sys.argv[2], threads=1, max_batch=1)
        ahead = [engine.stream([1], max_tokens=8000) for _ in range(200)]  # minutes of work
        stream = engine.astream([1])
        async def main():
            asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
            await stream.completion
        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            ahead.clear()
            for each in (stream, engine.astream([1], max_tokens=1)):
                print(asyncio.run(each.completion).finish_reason)
    """
    assert run_python(source, tiny_llama_folder, device) == "cancelled\nlength\n"


@pytest.mark.parametrize("method", ["logits", "score"])
def test_ctrl_c_interrupts_evaluation(cpu_engine, method):
    with cpu_engine.stream([13], **ENDLESS), interrupted(method):
        getattr(cpu_engine, method)([13, 13])
    assert cpu_engine.generate("one, two, three,", max_tokens=1) == " four"


@pytest.mark.parametrize("name", ["load", "generate", "score", "tokenize"])
def test_long_calls_release_the_gil(cpu_engine, gpt2_folder, name):
    options = _native.EngineOptions()
    options["device"] = "cpu"
    call = {
        # InferenceEngine first looks at files, which releases the GIL by itself.
        "load": lambda: _native.load(gpt2_folder, options),
        "generate": lambda: cpu_engine.generate([13], max_tokens=8, ignore_eos=True),
        "score": lambda: cpu_engine.score([13] * 32),
        "tokenize": lambda: cpu_engine.tokenize("many words " * 100_000),
    }[name]
    we_ran, it_saw_us = False, False

    def repeat():
        """One call may be over before the system gives the other thread a turn."""
        nonlocal it_saw_us
        deadline = time.monotonic() + 60
        while not we_ran and time.monotonic() < deadline:
            result = call()
            it_saw_us = we_ran
            del result  # only now, as dropping an engine may release the GIL too

    worker = threading.Thread(target=repeat)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # threads now switch only where one gives the GIL up
    try:
        worker.start()
        we_ran = True
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert it_saw_us


def test_a_shortage_reports_the_bytes_needed_and_free(gpt2_folder, device):
    with pytest.raises(DeviceError, match=r"\d+ bytes .* needed and \d+ bytes .* free.*kv_cache"):
        InferenceEngine(gpt2_folder, device=device, kv_cache_tokens=10**12)


def test_closing_dropping_and_failing_all_return_the_memory(gpt2_folder, device, tmp_path):
    def in_use():
        return resident_bytes() if device == "cpu" else -free_gpu_bytes(gpt2_folder)

    (tmp_path / "model.safetensors").symlink_to(gpt2_folder / "model.safetensors")
    config = (gpt2_folder / "config.json").read_text()
    (tmp_path / "config.json").write_text(config.replace('"n_layer": 12', '"n_layer": 13'))
    InferenceEngine(gpt2_folder, device=device).generate([13], max_tokens=2)  # one-time costs
    before = in_use()

    with InferenceEngine(gpt2_folder, device=device) as closed:
        stream = closed.stream([13], max_tokens=2)
        assert stream.completion.token_ids
        assert in_use() - before > closed.info.weight_bytes / 2
    InferenceEngine(gpt2_folder, device=device).generate([13], max_tokens=2)
    with pytest.raises(ModelError, match=r"h\.12"):
        InferenceEngine(tmp_path, device=device)
    with interrupted("__init__"):
        InferenceEngine(gpt2_folder, device=device)
    assert in_use() - before < closed.info.weight_bytes / 4


@pytest.mark.gpu
def test_another_process_on_the_gpu_counts_only_as_less_free_memory(gpt2_folder):
    with InferenceEngine(gpt2_folder, device="cuda", max_batch=2) as alone:
        expected = (alone.info.kv_cache_bytes, alone.generate("Hello", max_tokens=8))
    free_alone = free_gpu_bytes(gpt2_folder)

    hold = (
        "import sys, warpfuse;"
        "engine = warpfuse.InferenceEngine(sys.argv[1], device='cuda', kv_cache_tokens=32768);"
        "print(engine.info.kv_cache_bytes, flush=True);"
        "sys.stdin.read()"
    )
    command = [sys.executable, "-c", hold, gpt2_folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        held = int(other.stdout.readline())
        assert free_gpu_bytes(gpt2_folder) < free_alone - held
        with InferenceEngine(gpt2_folder, device="cuda", max_batch=2) as beside:
            assert (beside.info.kv_cache_bytes, beside.generate("Hello", max_tokens=8)) == expected


@pytest.mark.gpu
def test_gpt2_holds_under_a_gigabyte_until_it_needs_more(gpt2_folder):
    InferenceEngine(gpt2_folder, device="cuda").generate([13], max_tokens=2)  # one-time costs
    before = free_gpu_bytes(gpt2_folder)
    with InferenceEngine(gpt2_folder, device="cuda") as engine:
        engine.generate([13], max_tokens=2)
        held = before - free_gpu_bytes(gpt2_folder)
        assert held < 10**9 < engine.info.kv_cache_bytes
        engine.generate([[index] * 1000 for index in range(32)], max_tokens=2)
        assert before - free_gpu_bytes(gpt2_folder) > held + 10**9

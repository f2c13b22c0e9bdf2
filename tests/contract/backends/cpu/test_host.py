"""Modules that compile side by side come out as they do alone."""

import threading

import pytest

from contract.backends.cpu import host
from contract.backends.cpu.runtime import handler
from contract.backends.llvm.builder import module_text


@pytest.mark.parametrize("threads", [0, 1, 4])
def test_the_code_is_the_same_however_many_threads_can_start(threads, monkeypatch):
    def start(thread, real=threading.Thread.start):
        if len(started) == threads:
            raise RuntimeError("can't start new thread")
        started.append(real(thread))

    text, started = module_text([handler.build_runtime()]), []
    texts = [text.replace("@run", f"@run{i}") for i in range(3)]
    alone = [host.machine_code([each])[0] for each in texts]
    monkeypatch.setattr(host, "THREADS", 4)
    monkeypatch.setattr(threading.Thread, "start", start)
    assert host.machine_code(texts) == alone and len(set(alone)) == 3

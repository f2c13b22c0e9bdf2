"""Modules that compile side by side come out as they do alone, and are linked to their symbols."""

import ctypes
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
    alone = [host.compile_soon(each).result() for each in texts]
    monkeypatch.setattr(host, "_emitters", threading.Semaphore(4))
    monkeypatch.setattr(threading.Thread, "start", start)
    futures = list(map(host.compile_soon, texts))
    assert [future.result() for future in futures] == alone and len(set(alone)) == 3


LOOKUP = """
@given = external global i64
@table = internal {kind} [2 x i64] [i64 10, i64 20], align 64
@pointer = {kind} i64* getelementptr ([2 x i64], [2 x i64]* @table, i64 0, i64 1)
declare i64 @labs(i64) nobuiltin

define i64 @entry(i64 %x) nounwind {{
  %at = load volatile i64*, i64** @pointer
  %a = load volatile i64, i64* %at
  %b = load i64, i64* @given
  %c = call i64 @labs(i64 %x)
  %ab = add i64 %a, %b
  %sum = add i64 %ab, %c
  ret i64 %sum
}}
"""


@pytest.mark.parametrize("kind", ["constant", "global"])
def test_linked_code_finds_its_data_its_symbols_and_the_c_library(kind):
    code, given = host.compile_soon(LOOKUP.format(kind=kind)).result(), ctypes.c_int64(300)
    address = host.link(code, "entry", {"given": ctypes.addressof(given)})
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(-4) == 324

"""Finalisers that need LLVM while another thread is in it."""

import threading

from kernweave.machine.llvm_lock import uses_llvm, when_llvm_is_free


def test_a_finaliser_runs_at_once_if_llvm_is_free():
    events = []
    when_llvm_is_free(lambda: events.append("freed"))
    assert events == ["freed"]


def test_a_finaliser_does_not_wait_but_runs_when_the_other_thread_leaves():
    events, entered, may_leave = [], threading.Event(), threading.Event()

    @uses_llvm
    def work():
        entered.set()
        may_leave.wait(20)
        events.append("worked")

    (other := threading.Thread(target=work)).start()
    entered.wait(20)
    when_llvm_is_free(lambda: events.append("freed"))
    assert events == []
    may_leave.set()
    other.join()
    assert events == ["worked", "freed"]

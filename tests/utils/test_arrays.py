"""Batches and thread pools."""

import os
import threading

import pytest

from aipw_theory.utils.arrays import get_thread_count, map_in_threads


@pytest.mark.parametrize(("cpu_count", "expected"), [(None, 1), (3, 3), (64, 8)])
def test_get_thread_count_follows_the_cpus_of_the_process(monkeypatch, cpu_count, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "process_cpu_count", lambda: cpu_count)
    assert get_thread_count() == expected


def test_map_in_threads_uses_one_thread_on_one_cpu(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)

    def get_thread_id(_):
        threading.Event().wait(0.01)  # a larger pool would start another thread meanwhile
        return threading.get_ident()

    assert len(set(map_in_threads(get_thread_id, range(4)))) == 1

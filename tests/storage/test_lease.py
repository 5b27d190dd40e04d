import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardwright.core.storage import lease, locate
from shardwright.engine.gc import collect
from support.building import quick_build
from support.clusters import wait_until

HOLDER = """
import os, sys, time
from shardwright.core.storage import lease, locate
lease.RENEW_SECONDS = 0.1
with lease.hold(locate(sys.argv[1])):
    if copy := os.fork():
        print(copy, flush=True)
    time.sleep(600)
"""


@pytest.fixture(params=["tmp_path", pytest.param("bucket", marks=pytest.mark.slow)])
def place(request, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.05)
    return locate(request.getfixturevalue(request.param)) / "leases/build"


def test_one_holds_at_a_time(place):
    inside = []

    def take_a_turn(number):
        with lease.hold(place):
            inside.append(number)
            time.sleep(0.05)
            company = list(inside)
            inside.remove(number)
        return company

    with ThreadPoolExecutor(5) as threads:
        assert list(threads.map(take_a_turn, range(5))) == [[number] for number in range(5)]


def test_a_lease_is_held_exactly_inside_its_block(place):
    assert not lease.is_held(place)
    assert not place.is_file()
    with pytest.raises(KeyError), lease.hold(place, on_wait=pytest.fail):
        assert lease.is_held(place)
        raise KeyError
    assert not lease.is_held(place)
    with lease.hold(place, on_wait=pytest.fail):
        pass


@pytest.mark.slow
def test_a_waiter_outwaits_a_living_holder_and_takes_over_from_a_dead_one(place, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 3)
    waits, taken = [], threading.Event()

    def wait():
        with lease.hold(place, lambda: waits.append(1)):
            taken.set()

    with subprocess.Popen([sys.executable, "-c", HOLDER, place.url], stdout=subprocess.PIPE) as holder:
        copy = int(holder.stdout.readline())
        try:
            threading.Thread(target=wait, daemon=True).start()
            wait_until(lambda: waits)
            assert not taken.wait(lease.EXPIRY_SECONDS + 0.5)
            holder.kill()
            assert taken.wait(60)
            assert waits == [1]
        finally:
            holder.kill()
            os.kill(copy, signal.SIGKILL)


@pytest.mark.slow
def test_a_holder_that_was_replaced_leaves_its_successor_alone(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    place = locate(bucket) / "lease"
    with lease.hold(place):
        place.update(lambda _: b"successor")
        assert not lease.is_held(place)  # nobody renews it
    assert place.read() == b"successor"


def test_a_lock_whose_file_was_removed_is_taken_anew(tmp_path):
    place, waiting = locate(tmp_path) / "lease", threading.Event()

    def wait():
        with lease.hold(place, waiting.set):
            return lease.is_held(place)

    with ThreadPoolExecutor(1) as threads:
        with lease.hold(place):
            held = threads.submit(wait)
            assert waiting.wait(60)
            place.remove()
        assert held.result()


@pytest.mark.slow
def test_only_the_moments_after_a_kill_are_waited_out_and_the_wait_is_told(tmp_path, bucket, proxy, monkeypatch, capfd):
    """Each look at a lease is a request, so their number shows what was waited for."""
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2)
    keys = {"inputs": [{"n": 1}], "output": {"path": f"{bucket}/out"}}
    control = locate(f"{bucket}/out/.work")

    def looks(at):
        return sum(each.action == "get" and at in each.key for each in proxy.requests)

    (control / "leases/gc").write(b"killed")
    quick_build(tmp_path, **keys)
    assert "or was killed moments ago: waiting for it" in capfd.readouterr().err
    for number in range(7):
        (control / f"running/{number:032x}").write(b"killed")
    time.sleep(lease.EXPIRY_SECONDS + 2)  # the store's clock tells whole seconds

    proxy.reset()
    quick_build(tmp_path, **keys)
    assert looks("leases/gc") == 1
    assert collect(control.parent, 1, False, pytest.fail)[-1].startswith("removed 0 versions")
    assert looks("running/") <= 7 * 3
    assert "waiting" not in capfd.readouterr().err
    assert not (control / "running").walk()

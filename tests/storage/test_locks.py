import socket
import subprocess
import sys
import threading

from shardwright.core.storage import locks

HOLDER = """
import sys, time
from shardwright.core.storage import locks
with locks.exclusive(sys.argv[1]):
    print(flush=True)
    time.sleep(600)
"""


def take_in_background(path):
    taken = threading.Event()

    def take():
        with locks.exclusive(str(path)):
            pass
        taken.set()

    threading.Thread(target=take, daemon=True).start()
    return taken


def test_a_killed_holders_lock_is_taken_without_waiting_for_it_to_expire(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "ABANDONED_SECONDS", 600)
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path / "lock"], stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            taken = take_in_background(tmp_path / "lock")
            assert not taken.wait(0.2)
        finally:
            holder.kill()
    assert taken.wait(60)
    assert not list(tmp_path.iterdir())


def test_another_machines_lock_is_taken_only_once_it_has_expired(tmp_path, monkeypatch):
    (tmp_path / "lock.holder").write_text(f"not-{socket.gethostname()} 99999999 abc")
    taken = take_in_background(tmp_path / "lock")
    assert not taken.wait(0.2)
    monkeypatch.setattr(locks, "ABANDONED_SECONDS", 0.1)
    assert taken.wait(60)

import subprocess
import sys

from t.harness.process import ROOT, free_port, listening, wait_for

KILLED = """
import os, sys
from t.harness.brokers import Redis
print(Redis(sys.argv[1]).start().port, flush=True)
os.kill(os.getpid(), 9)
"""


def test_a_run_has_ports_of_its_own_and_leaves_no_broker_when_it_is_killed(tmp_path):
    ours = free_port()
    done = subprocess.run(
        [sys.executable, "-c", KILLED, tmp_path], cwd=ROOT, stdout=subprocess.PIPE
    )
    assert int(done.stdout) // 100 != ours // 100
    wait_for(lambda: not listening(int(done.stdout)), "its Redis to go")

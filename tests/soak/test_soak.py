"""A short run of `make soak`, and proof that the soak notices what it looks for."""

import os
import subprocess
import sys

import pytest

from tests.support.faults import CHECKOUT

SABOTAGE = {
    # Replacements lose the generators' states.
    "wrong batch": "RestartPolicy.add_result = lambda self, result: self.pending.popleft()",
    "left behind": (
        "WorkerProcess.close = lambda self, close=WorkerProcess.close: (close(self), os.open(os.devnull, os.O_RDONLY))"
    ),
    "hangs": "WorkerSlot.launch_if_needed = lambda self: None",
}
PRELUDE = """
import os, sys
from resilient_loader.supervision.slot import WorkerProcess, RestartPolicy, WorkerSlot
from tests.soak.__main__ import main
"""


def soak(*arguments, sabotage=""):
    command = [sys.executable, "-c", f"{PRELUDE}{sabotage}\nsys.exit(main())", "--outage", "0", *arguments]
    return subprocess.run(command, cwd=CHECKOUT, env=os.environ, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_faults_leave_no_wrong_batch_hang_or_leak():
    result = soak("--seed", "44", "--faults", "250", "--lanes", "3", "--outage", "1")
    assert result.returncode == 0, result.stdout
    counts = {
        name.strip(): int(count) for name, _, count in (line.rpartition(" ") for line in result.stdout.splitlines())
    }
    assert counts["faults in all"] >= 250 and counts["restart events"] >= 50
    assert {"SIGKILL in mid-send", "SIGSTOP in mid-send", "SIGKILL template", "proxy reset"} <= set(counts)


@pytest.mark.slow
@pytest.mark.parametrize("symptom", SABOTAGE)
def test_the_soak_notices_a_broken_loader_and_prints_the_seed(symptom):
    deadline = "30" if symptom == "hangs" else "100"
    result = soak(
        "--round", "100011", "--faults", "1", "--lanes", "1", "--deadline", deadline, sabotage=SABOTAGE[symptom]
    )
    assert result.returncode == 1
    assert symptom in result.stdout.partition("FAILED with seed 100011")[2] and "--round 100011" in result.stdout

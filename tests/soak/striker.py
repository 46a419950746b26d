"""Faults from outside, at moments that no worker chooses."""

import collections
import contextlib
import os
import resource
import signal
import threading

import psutil

from tests.soak.scenario import AUTO_SECONDS
from tests.support.census import session_members
from tests.support.peers import is_helper_program


class Striker(threading.Thread):
    """Deals a scenario's blows while it is entered.

    It runs in a session of its own, beside one loader. So the members of that session which are not among the
    `bystanders` are that loader's processes, and nothing else gets a signal.
    """

    def __init__(self, scenario, proxy, bystanders):
        super().__init__()
        self.struck = collections.Counter()
        self.shortage = threading.Lock()  # `iter(loader)` raises without descriptors, as torch's does
        self._scenario, self._proxy, self._bystanders = scenario, proxy, bystanders
        self._over = threading.Event()
        self._error = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self._over.set()
        self.join()
        if self._error:
            raise self._error

    def run(self):
        try:
            if self._scenario.outage:
                self._long_outage()
            for pause, fault, luck in self._scenario.blows:
                if self._over.wait(pause):
                    return
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._deal(fault, luck)
        except Exception as error:
            self._error = error

    def _deal(self, fault, luck):
        if fault == "outage":
            self._outage(0.3 * luck, "outage, under a second")
        elif victims := self._find("template" in fault):
            victim = victims[int(luck * 1000) % len(victims)]
            if fault == "no descriptors":
                self._starve(victim, luck)
            elif fault.startswith("SIGKILL") or victim.status() != psutil.STATUS_STOPPED:
                victim.send_signal(signal.Signals[fault.split()[0]])  # psutil checks that the id has not been reused
                self.struck[fault] += 1
                if "SIGCONT" in fault:  # perhaps just as the watchdog gives up on it
                    limit = self._scenario.our_args["watchdog_timeout"]
                    self._over.wait(1.5 * luck * (AUTO_SECONDS if limit == "auto" else limit))
                    victim.resume()

    def _find(self, templates):
        us = psutil.Process()
        members = [process for process in session_members(us.pid) if process.pid not in self._bystanders]
        workers = {process.pid for process in members if process.ppid() != us.pid}
        members = [p for p in members if p.ppid() not in workers and not is_helper_program(p)]
        return [p for p in members if (p.ppid() == us.pid and p.cmdline() == us.cmdline()) == templates]

    def _starve(self, victim, luck):
        """The main process runs short of descriptors just when it needs some for a replacement."""
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        highest = max(map(int, os.listdir("/proc/self/fd")))
        with self.shortage:
            victim.kill()
            self.struck["SIGKILL worker"] += 1
            resource.setrlimit(resource.RLIMIT_NOFILE, (3 + int(luck * highest), limits[1]))
            try:
                self._over.wait(0.3)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    def _long_outage(self):
        while self._proxy.connections < 3 and not self._over.wait(0.005):
            pass
        self._outage(self._scenario.outage, f"outage, {self._scenario.outage:g} s")

    def _outage(self, seconds, name):
        self._proxy.start_outage()
        before = self._proxy.connections
        cut_short = self._over.wait(seconds)
        if self._proxy.connections > before and not cut_short:  # somebody was turned away
            self.struck[name] += 1
        self._proxy.end_outage()

"""Starts `python -m pipeline` without paying for its imports again, which take most of a short command's time.

The server is this file, run as a script: it imports everything once, and forks for each command. A command is
a real process, with its own directory, environment, streams, signals and exit code, and it ends through the
interpreter's own shutdown. Its parent is a second fork, which reports the exit code and, as `Child`'s guard
does, kills what is left once the test lets go or dies.
"""

import atexit
import gc
import importlib
import inspect
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

_FAUST = """app.router assignor.leader_assignor assignor.partition_assignor events livecheck sensors tables.sets
    topics transport.drivers.aiokafka web.cache.backends.memory web.drivers.aiohttp worker"""
_IMPORTED_LATE = [
    *(f"faust.{name}" for name in _FAUST.split()),
    *(f"rich.{name}" for name in ("console", "markup", "progress", "table")),
    "encodings.idna",
]


class ForkServer:
    def __init__(self, environment):
        self.environment = environment
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        atexit.register(self.close)

    def start(self, arguments, script="", *, cwd, env, stdin, stdout, stderr):
        """The three streams are open files. A `script` is run in place of the command, as by `python -c`."""
        ours, theirs = socket.socketpair()
        with theirs:
            files = [each.fileno() for each in (theirs, stdin, stdout, stderr)]
            socket.send_fds(self._requests, [b"."], files)
        ours.sendall(json.dumps([arguments, script, str(cwd), env]).encode() + b"\n")
        return Forked(arguments, ours)

    def close(self):
        self._requests.close()
        self._process.wait()


class Forked:
    """What the tests use of `Child`."""

    def __init__(self, arguments, line):
        self.args = arguments
        self.returncode = None
        self._line = line
        self._reading = threading.Lock()
        self.pid = self._number()

    def poll(self):
        with self._reading:
            if self.returncode is None and self._has_ended(0):
                self.returncode = self._number()
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None and not self._has_ended(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, how):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, how)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def stop(self, grace=20):
        self.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.wait(grace)
        self.kill()
        self.wait()
        self._line.close()
        return self.returncode

    def _has_ended(self, seconds):
        watch = select.poll()
        watch.register(self._line, select.POLLIN)
        return bool(watch.poll(None if seconds is None else seconds * 1000))

    def _number(self):
        answer = self._line.recv(4, socket.MSG_WAITALL)
        assert answer, "the fork server has died"
        return int.from_bytes(answer, signed=True)


def _import_everything():
    import pipeline

    gc.disable()
    modules = pkgutil.walk_packages(pipeline.__path__, "pipeline.", onerror=lambda name: None)
    for name in [*(module.name for module in modules), "agents.wiring", *_IMPORTED_LATE]:
        if not name.startswith(("pipeline.__main__", "pipeline.demo")):
            with suppress(Exception):  # a command that needs the module will meet the error itself
                importlib.import_module(name)
    with suppress(Exception):
        _fill_caches()
    gc.freeze()  # else each fork's collector would copy every page
    gc.enable()


def _fill_caches():
    """What libraries work out on first use, whatever the config and the environment."""
    from faust import stores, transport, web

    from pipeline.common.section import Section

    sections = [Section]
    for section in sections:
        sections += section.__subclasses__()
        section.model_rebuild()
    inspect.getmodule(
        compile("", "<none>", "exec")
    )  # each of Faust's decorators asks; it looks at every module
    for drivers in (stores, transport.drivers, web.drivers, web.cache.backends):
        drivers.by_name.__self__._maybe_finalize()


def _serve(requests):
    """Returns only in a command's own process, with its script."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while files := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _start(socket.socket(fileno=files[0]), files[1:])
        for file in files:
            os.close(file)
    os._exit(0)


def _start(line, streams):
    os.setpgid(0, 0)
    with line.makefile("rb") as request:
        arguments, script, cwd, environment = json.loads(request.readline())
    if pid := os.fork():
        _guard(line, pid)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.path.insert(0, cwd)
    sys.argv[1:] = arguments
    line.close()
    return script


def _guard(line, pid):
    def report():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        line.sendall(code.to_bytes(4, signed=True))

    try:
        line.sendall(pid.to_bytes(4, signed=True))
        threading.Thread(target=report).start()
        line.recv(1)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _import_everything()
    if script := _serve(socket.socket(fileno=int(sys.argv[1]))):
        exec(script, {"__name__": "__main__"})
    else:
        runpy.run_module("pipeline", run_name="__main__", alter_sys=True)

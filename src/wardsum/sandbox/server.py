"""The fork server, and the small keeper process that clears up after it."""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path

from wardsum.sandbox import child, libraries, scratch
from wardsum.sandbox.wire import MESSAGE, Kind, Settings, message


def main() -> None:
    """Start the server, then wait for the agent to write to our standard input or to die."""
    settings = Settings(**json.loads(sys.argv.pop()))
    server = os.fork()
    if server == 0:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _serve(settings)
        os._exit(0)
    # A service manager signals every process of the site at once, and the folder must still go.
    for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(stop, signal.SIG_IGN)
    os.close(settings.control)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.setpgid(server, server)
    sys.stdin.buffer.read(1)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(server, signal.SIGKILL)
    os.waitpid(server, 0)
    scratch.remove(Path(settings.folder))


def _serve(settings: Settings) -> None:
    control = socket.socket(fileno=settings.control)
    gc.disable()  # Collections slow the imports, and leave holes that children would write to.
    worker = importlib.import_module(settings.worker)
    if settings.gpu:
        libraries.load_for_gpu()
    else:
        worker.warm_up()
    # Here, so that the absence of `work` stops the start.
    work = child.Worker(worker.work, getattr(worker, "watch", None))
    libraries.prepare(settings.files)
    confinement = None
    if settings.confined:
        from wardsum.sandbox.confinement import Confinement

        confinement = Confinement(settings)
    # Unlike os.waitpid, this can discard the exit status. A child chooses its status, and later
    # children could find it in the memory that they inherit.
    waitpid = ctypes.CDLL(None).waitpid
    gc.freeze()
    gc.enable()
    controls = [control]  # Its owner's, and then one for each process that borrows it.
    control.sendall(message(Kind.WARM, os.getpid()))

    while True:
        asking = select.select(controls, [], [])[0][0] if len(controls) > 1 else control
        request, descriptors = _next_request(asking)
        if not request:
            if asking is control:
                return
            controls.remove(asking)
            continue
        kind, pid = MESSAGE.unpack(request)
        if kind == Kind.REAP:
            waitpid(pid, None, 0)
        elif kind == Kind.LEND:
            controls.append(socket.socket(fileno=descriptors.pop()))
            with contextlib.suppress(ConnectionError):
                controls[-1].sendall(message(Kind.WARM, os.getpid()))
        elif os.fork() == 0:
            for each in controls:
                each.close()
            channel, log = descriptors
            child.live(channel, log, work, confinement)
        for descriptor in descriptors:
            os.close(descriptor)


def _next_request(control: socket.socket) -> tuple[bytes, list[int]]:
    try:
        return socket.recv_fds(control, MESSAGE.size, 2)[:2]
    except ConnectionError:
        return b"", []

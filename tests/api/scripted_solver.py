"""A solver process that misbehaves as the graph's name says, and otherwise plans for real."""

import os
import signal
import socket
import time
from pathlib import Path

from api.solving.child import main
from planner.planning import make_plan


def scripted(request, progress):
    action, _, argument = ((request.graph and request.graph.name) or "").partition(":")
    if action == "spin":
        progress(str(os.getpid()), 0.5)
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and not Path(argument or "/nowhere").exists():
            time.sleep(0.01)
    elif action == "crash" and not Path(argument or "/nowhere").exists():
        if argument:
            Path(argument).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "hog":
        held = []
        for _ in range(60):
            held.append(b"x" * 2**24)
            time.sleep(0.02)
    elif action == "raise":
        raise KeyError("a secret of the server")
    elif action == "connect":
        socket.create_connection(("127.0.0.1", int(argument))).close()
    return make_plan(request, progress)


if __name__ == "__main__":
    main(scripted)

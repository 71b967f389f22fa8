"""The process in which a node works. It stays, with its model and data, until it dies or hangs."""

import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import Connection
from pathlib import Path

from subspace_fl.client.node import Node
from subspace_fl.common.console import log, show_log
from subspace_fl.common.errors import Refusal
from subspace_fl.transport.wire import Packet

LONGEST_WAIT = 7 * 24 * 3600.0


class Worker:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._start()

    def answer(self, packet: Packet | Refusal, seconds: float) -> Packet:
        """A worker that is lost is replaced, and the server is told at once."""
        if isinstance(packet, Refusal):
            return Node(self._folder).answer(packet)
        if not self._process.is_alive():
            self._restart()
        try:
            for part in packet:
                self._pipe.send_bytes(part)
            if self._pipe.poll(seconds if 0 < seconds < LONGEST_WAIT else LONGEST_WAIT):
                return Packet(self._pipe.recv_bytes(), self._pipe.recv_bytes())
            fault = "its worker did not finish in time"
        except (EOFError, OSError):
            fault = "its worker died, perhaps killed for lack of memory"
        self._restart()
        return Node(self._folder).answer(Refusal(fault))

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _restart(self) -> None:
        log.warning("Starting the worker again.")
        self.close()
        self._start()

    def _start(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_work, args=(self._folder, theirs), daemon=True)
        self._process.start()
        theirs.close()


def _work(folder: Path, pipe: Connection) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # its parent ends it
    threading.Thread(target=end_with_parent, daemon=True).start()
    show_log()
    node = Node(folder)
    import subspace_fl.client.host  # noqa: F401  # while there is nothing else to do

    while True:
        for part in node.answer(Packet(pipe.recv_bytes(), pipe.recv_bytes())):
            pipe.send_bytes(part)

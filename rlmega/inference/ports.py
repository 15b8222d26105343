"""Ports for an SGLang server, which binds them only once it has loaded."""

import errno
import secrets
import socket

from rlmega.distributed import network

_RUN = 16
# Above the ports of Ray's workers, and below the kernel's own range, so that neither takes one meanwhile.
_FIRSTS = range(20000, 32000, _RUN)


class Ports:
    """A run of free ports. Until `release`, no other engine on this machine gets them, of this job or of another."""

    def __init__(self, address: str) -> None:
        while not self._take(address, secrets.choice(_FIRSTS)):
            pass

    def release(self) -> None:
        self._claim.close()

    def _take(self, address: str, first: int) -> bool:
        self.http = first
        self.attention = first + 1  # from which data-parallel attention counts its own
        self._claim = socket.socket(socket.AF_UNIX)
        try:
            self._claim.bind(f"\0rlmega-ports-{first}")  # a name that goes with its process, however that ends
            for port in range(first, first + _RUN):
                network.listen(address, port).close()
        except OSError as error:
            self.release()
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        return True

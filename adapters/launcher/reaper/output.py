"""What a process prints on one stream.

Invariant: however much it prints, only a bounded start and end are held, in memory and on disk.
"""

import os

SAVED_BYTES = 8 * 2**20
"""How much of each end of the agent's output the verifier gets."""
SHOWN_BYTES = 8192
"""How much of the end of any stream a message can show."""
_LARGEST_PIPE_BYTES = 2**20


class Output:
    def __init__(self, bytes_at_each_end: int) -> None:
        reader, writer = os.pipe()
        self.reader, self.writer = os.fdopen(reader, "rb", buffering=0), os.fdopen(writer, "wb", buffering=0)
        self.dropped = 0
        self._limit = bytes_at_each_end
        self._start, self._end = bytearray(), bytearray()

    def read(self) -> None:
        """Takes all that the pipe holds. Call it only when `reader` is readable."""
        chunk = self.reader.read(_LARGEST_PIPE_BYTES)
        if not chunk:
            self.reader.close()
        room = self._limit - len(self._start)
        self._start += chunk[:room]
        self._end += chunk[room:]
        excess = max(0, len(self._end) - self._limit)
        del self._end[:excess]
        self.dropped += excess

    def kept(self) -> bytes:
        if not self.dropped:
            return bytes(self._start + self._end)
        # A cut may split a character, and a verifier must still be able to read the file as text.
        start, end = self._start.decode(errors="ignore"), self._end.decode(errors="ignore")
        return f"{start}\n[{self.dropped} bytes of output were left out]\n{end}".encode()

    def shown(self) -> str:
        return (self._start[-SHOWN_BYTES:] + self._end[-SHOWN_BYTES:])[-SHOWN_BYTES:].decode(errors="replace")

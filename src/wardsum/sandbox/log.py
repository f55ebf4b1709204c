"""A bounded copy of what a child prints."""

KEPT_BYTES = 32 * 1024


class Log:
    """Keeps the start and the end, where the traceback is."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self._dropped = 0

    def add(self, chunk: bytes) -> None:
        self._kept += chunk
        excess = max(0, len(self._kept) - 2 * KEPT_BYTES)
        del self._kept[KEPT_BYTES : KEPT_BYTES + excess]
        self._dropped += excess

    def note(self, remark: str) -> None:
        self.add(f"\n[{remark}]\n".encode())

    def text(self) -> str:
        gap = f"\n[{self._dropped} bytes left out]\n".encode() if self._dropped else b""
        return (self._kept[:KEPT_BYTES] + gap + self._kept[KEPT_BYTES:]).decode(errors="replace")

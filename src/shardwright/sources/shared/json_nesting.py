"""Where a long JSON value ends, by its brackets and quotes alone. A parser would take many times its size to tell."""

import numpy as np

_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_OTHERS = bytes(set(range(256)) - set(b'[]{}"'))


class Nesting:
    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaping = False

    def ends_in(self, piece: bytes) -> bool:
        """Whether the value ends in this next piece of it."""
        piece = (b"\\" + piece if self._escaping else piece).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaping = piece.endswith(b"\\")
        if not len(codes := np.frombuffer(piece.translate(None, _OTHERS), np.uint8)):
            return False
        in_string = np.logical_xor.accumulate(codes == ord('"')) ^ self._in_string
        depths = np.cumsum(_STEPS.take(codes) * ~in_string, dtype=np.int32) + self._depth
        self._depth, self._in_string = int(depths[-1]), bool(in_string[-1])
        return bool(((depths <= 0) & ~in_string).any())

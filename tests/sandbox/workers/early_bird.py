"""Notes at import which files a child holds, and tries to keep one open for later."""

import os
import stat


def _is_regular(descriptor):
    try:
        return stat.S_ISREG(os.fstat(descriptor).st_mode)
    except OSError:
        return False


held = [descriptor for descriptor in range(64) if _is_regular(descriptor)]
kept = os.dup2(os.open("kept", os.O_RDWR | os.O_CREAT), 40)

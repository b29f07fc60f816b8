"""The lock around our uses of llvmlite. It also guards our own state that is made once."""

from __future__ import annotations

import os
import threading

LOCK = threading.RLock()

# A fork while another thread compiles would leave this lock, and llvmlite's own, held for ever in the child.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

"""`python -m tests.null_gpu ARGS...` is `python ARGS...` on the null GPU."""

import os
import sys

from tests.null_gpu import build

if reason := build.obstacle():
    sys.exit(reason)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | build.environment())

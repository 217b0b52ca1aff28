"""Settings of the fork server, which is the only process that imports this module."""

import atexit
import gc
import os
import signal

# It only imports modules, which leaves no garbage. Collecting would take a tenth of that time.
gc.disable()
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)
atexit.register(gc.freeze)

# Ctrl-C reaches every process. The command stops its workers, which would each print a traceback.
signal.signal(signal.SIGINT, signal.SIG_IGN)
# So does a wall-time SIGTERM. Dask cannot close a cluster whose worker was being forked when the
# fork server died, so the fork server stays until the command has exited.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

"""For the programs that the tests start. A third of a short run would go to garbage collection in imports."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)

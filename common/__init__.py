"""The core: what an algorithm cannot do without. No network, loss or training loop lives here.

`common.harness` adds what makes a long run safe, and the core never imports it.
"""

from common.compat import keep_old_imports

keep_old_imports()

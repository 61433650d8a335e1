"""Us and the peers, on the same work, in one run. `docs/performance.md` has the method."""

import os

os.environ["RESILIENCE_SETTINGS"] = os.devnull  # the defaults, not the billing application's

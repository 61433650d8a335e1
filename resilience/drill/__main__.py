"""`resilience worker`, held to the servers in its environment whatever the user's modules say."""

import os
import runpy
import sys

from resilience import settings

if __name__ == "__main__":
    url, address = os.environ["RESILIENCE_POSTGRES__URL"], os.environ["TEMPORAL_ADDRESS"]
    settings.use_local_stack(
        {
            "postgres": {"url": url},
            "temporal": {"address": address, "task_queue": sys.argv[1]},
            "worker": {"log_level": "info"},
        }
    )
    sys.argv[1:] = ["worker"]
    runpy.run_module("resilience", run_name="__main__")

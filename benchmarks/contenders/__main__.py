import asyncio
import importlib
import sys

asyncio.run(importlib.import_module(f"benchmarks.contenders.{sys.argv[1]}").work())

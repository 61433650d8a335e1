import asyncio
import importlib
import signal
import sys

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
asyncio.run(importlib.import_module(f"benchmarks.contenders.{sys.argv[1]}").work())

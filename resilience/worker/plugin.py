"""`ResiliencePlugin`."""

from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.plugin import SimplePlugin


class ResiliencePlugin(SimplePlugin):
    def __init__(self) -> None:
        super().__init__("resilience", data_converter=pydantic_data_converter)

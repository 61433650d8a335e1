"""An order: the fee, an approval, the settlement."""

from datetime import timedelta
from typing import Literal

from temporalio import workflow

from activities.orders import Order, deduct_fee, settle

STEP_TIMEOUT = timedelta(minutes=1)


@workflow.defn
class OrderWorkflow:
    approved: bool | None = None

    @workflow.run
    async def run(self, order: Order) -> Literal["settled", "declined"]:
        await workflow.execute_activity(deduct_fee, order, start_to_close_timeout=STEP_TIMEOUT)
        await workflow.wait_condition(lambda: self.approved is not None)
        if not self.approved:
            return "declined"
        await workflow.execute_activity(settle, order, start_to_close_timeout=STEP_TIMEOUT)
        return "settled"

    @workflow.signal
    def resume(self, approved: bool) -> None:
        if self.approved is None:
            self.approved = approved

"""An order: the fee, an approval, the settlement."""

from datetime import timedelta
from typing import Literal

from pydantic import BaseModel
from temporalio import workflow

from activities.orders import Order, deduct_fee, settle
from resilience import bookmark

STEP_TIMEOUT = timedelta(minutes=1)
APPROVAL_TIMEOUT = timedelta(days=7)


class Approval(BaseModel):
    approved: bool


@workflow.defn
class OrderWorkflow:
    @workflow.run
    async def run(self, order: Order) -> Literal["settled", "declined", "expired"]:
        await workflow.execute_activity(deduct_fee, order, start_to_close_timeout=STEP_TIMEOUT)
        try:
            approval = await bookmark("approval", Approval, timeout=APPROVAL_TIMEOUT)
        except TimeoutError:
            return "expired"
        if not approval.approved:
            return "declined"
        await workflow.execute_activity(settle, order, start_to_close_timeout=STEP_TIMEOUT)
        return "settled"

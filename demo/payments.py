"""The demo's second act: the payment provider goes down under the job `charge`."""

import asyncio

from activities.charges import charge
from activities.orders import Order
from demo.narration import say
from demo.provider import Provider
from resilience.drill import Harness

OUTAGE = 6


async def charge_through_an_outage(
    harness: Harness, provider: Provider, orders: list[Order]
) -> list[str]:
    """Returns what went wrong."""
    say("Taking the payment provider down", fault=True)
    provider.is_down = True
    say(f"Charging {len(orders)} orders")
    handles = [await harness.jobs.run(charge, order) for order in orders]
    await harness.workers[0].logs("breaker.opened")
    await asyncio.sleep(OUTAGE)
    say(f"The provider is back. It had {provider.refused} calls while it was down")
    provider.is_down = False

    outcomes = await asyncio.gather(*(h.result() for h in handles), return_exceptions=True)
    problems = [f"a charge ended as {o!r}" for o in outcomes if isinstance(o, BaseException)]
    paid = sorted(payment["order_id"] for payment in provider.payments.values())
    if paid != [order.id for order in orders]:
        problems.append(f"the provider took payments for the orders {paid}")
    if not problems:
        say(f"All {len(orders)} orders were charged, once each")
    return problems

"""What the README's example imports, and a workflow for it. The provider loses its first reply."""

from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from temporalio import workflow


class Order(BaseModel):
    id: int


class Model(DeclarativeBase):
    pass


class Payment(Model):
    __tablename__ = "payments"

    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int]


class Provider:
    async def charge(self, order, idempotency_key):
        is_first = not Path("keys").exists()
        with Path("keys").open("a") as keys:
            print(idempotency_key, file=keys)
        if is_first:
            raise ConnectionResetError


stripe = Provider()


@workflow.defn(sandboxed=False)
class Checkout:
    @workflow.run
    async def run(self, order: Order) -> None:
        await workflow.execute_activity(
            "charge", order, start_to_close_timeout=timedelta(seconds=30)
        )

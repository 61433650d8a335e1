from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Model(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)


class Order(Model):
    __tablename__ = "orders"


class Payment(Model):
    __tablename__ = "payments"
    order_id: Mapped[int]

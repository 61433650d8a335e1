from alembic import op
from sqlalchemy import Column, Integer

revision, down_revision = "first", None


def upgrade():
    op.create_table("orders", Column("id", Integer, primary_key=True))
    op.create_table(
        "payments", Column("id", Integer, primary_key=True), Column("order_id", Integer)
    )

"""How the manual of release 0.1.0 lent `db` to SQLAlchemy. Programs have copies of it."""

from contextlib import contextmanager
from contextvars import ContextVar

from sqlalchemy import NullPool, create_engine
from sqlalchemy.orm import Session

lent = ContextVar("lent")


class Borrowed:
    """The job's connection. Ending its transaction is left to the job."""

    def __getattr__(self, name):
        if name in ("commit", "rollback", "close", "add_notice_handler"):
            return lambda *_: None
        return getattr(lent.get(), name)


engine = create_engine(
    "postgresql+psycopg://", creator=Borrowed, poolclass=NullPool, use_native_hstore=False
)


@contextmanager
def session_on(db):
    lent.set(db)
    with (
        engine.begin() as outer,
        Session(outer, join_transaction_mode="create_savepoint") as session,
    ):
        yield session
        session.commit()

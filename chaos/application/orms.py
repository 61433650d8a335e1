"""Work through SQLAlchemy, asyncpg and Django, written as their own manuals say."""

import asyncpg
from django.db import models, transaction
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from resilience import job


class Model(DeclarativeBase):
    pass


class Effect(Model):
    __tablename__ = "effects"

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str]
    part: Mapped[str]


class DjangoEffect(models.Model):  # type: ignore[misc]
    number = models.BigAutoField(primary_key=True)
    id = models.TextField()
    part = models.TextField()

    class Meta:
        app_label, db_table = "chaos", "effects"


@job(timeout="1m")
async def async_session(id: str, db: AsyncSession) -> None:
    db.add(Effect(id=id, part="first"))
    await db.commit()
    db.add(Effect(id=id, part="second"))


@job(timeout="10s")
def sync_session(id: str, db: Session) -> None:
    db.add(Effect(id=f"forbidden-rollback-{id}", part=""))
    db.flush()
    db.rollback()
    db.add(Effect(id=id, part=""))
    db.commit()


@job(timeout="1m")
async def through_asyncpg(id: str, db: asyncpg.Connection) -> None:
    async with db.transaction():
        await db.fetch("SELECT * FROM accounts")
        await db.execute("INSERT INTO effects (id, part) VALUES ($1, '')", id)


@job(atomic=True, timeout="1m")
def through_django(id: str) -> None:
    with transaction.atomic():
        DjangoEffect.objects.create(id=id)


@job(atomic=True, exclusive="key:{key}", timeout="1m")
def exclusive_django(id: str, key: str) -> None:
    """It shares its keys with `exclusive`, whose lock is of the other kind."""
    with transaction.get_connection().cursor() as cursor:
        cursor.execute("SELECT coalesce(max(turn), 0) + 1 FROM turns WHERE key = %s", [key])
        following = cursor.fetchone()
        DjangoEffect.objects.create(id=id)
        cursor.execute("INSERT INTO turns VALUES (%s, %s)", [key, *following])

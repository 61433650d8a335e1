import asyncio

from alembic import context
from database import engine


def migrate(connection):
    context.configure(connection=connection)
    context.run_migrations()


async def main():
    async with engine.begin() as connection:
        await connection.run_sync(migrate)
    await engine.dispose()


asyncio.run(main())

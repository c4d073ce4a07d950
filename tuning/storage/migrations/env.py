"""Alembic runs this, inside the transaction that engine.py has opened and locked."""

from alembic import context

settings = context.config.attributes
context.configure(connection=settings["connection"], version_table=settings["version_table"], render_as_batch=True)
context.run_migrations()

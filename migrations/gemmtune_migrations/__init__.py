"""The database's Alembic migrations, one `versions/NNNN_topic.py` for each schema version.

A migration adds rather than changes where it can, so that a release can be rolled back.
"""

OLDEST_READER = "0001"
"""The oldest schema version whose release can still work on a database migrated by this one.

Raise it only with a migration that breaks older releases.
"""

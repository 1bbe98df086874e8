"""The tuning database: the same SQL on SQLite and PostgreSQL. All of it blocks."""

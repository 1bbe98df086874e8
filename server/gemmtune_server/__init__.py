"""The tuning service: API, store, jobs, dashboard and command line."""

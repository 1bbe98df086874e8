"""What the benchmarks of the service and of the dashboard both stand on."""

"""The generated stubs of `proto/gemmtune/v1`."""

from tests.emulator.backends import backend  # noqa: F401

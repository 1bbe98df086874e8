"""The SGLang plug-in. `GEMMTUNE_ENABLE=1` switches it on; nothing here is called by hand."""

from gemmtune._engines.servers import SGLANG


def install() -> None:
    """SGLang calls this in its launcher, and in each scheduler before a model is loaded."""
    SGLANG.require_known_version()
    with SGLANG.expected_hooks():
        from gemmtune.sglang._runner import attach

        attach()

from gemmtune_kernels.dispatch.plan_cache import Call, PlanCache


def test_a_mapping_that_a_layer_keeps_is_left_empty_by_a_clear_in_the_midst_of_an_addition():
    cache = PlanCache()

    class Interrupted:
        """Traits that are hashed between finding the layer's mapping and writing to it."""

        def __hash__(self):
            cache.clear()
            return 0

    cache.add_call("layer", "first", Call(None))
    kept = cache.calls_of("layer")
    assert list(kept) == ["first"]
    cache.add_call("layer", Interrupted(), Call(None))
    assert not kept

"""`python -m tests.serving.sglang.engine CHECKPOINT ANSWERS MODE` serves `requests` in SGLang."""

from gemmtune_kernels.backends.families import cost
from tests.serving.requests import BEST_TOKENS, CAPTURED, requests, run

OPTIONS = {
    "skip_tokenizer_init": True,
    "context_length": 256,
    "max_running_requests": 8,
    "chunked_prefill_size": 128,
    "enable_mixed_chunk": True,
    "disable_radix_cache": True,
    "max_total_tokens": 2048,  # With a cache of fixed size, engines can share a GPU.
    "mem_fraction_static": 0.99,
    "sleep_on_idle": True,
    "log_level": "info",
    "decode_log_interval": 1,  # The log says which steps replayed a graph.
}
ON_THE_CPU = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "disable_custom_all_reduce": True,
    "disable_overlap_schedule": True,
    "enforce_disable_flashinfer_allreduce_fusion": True,
}


def serve(folder, compiled):
    from sglang.srt.entrypoints.engine import Engine

    graphs = {"cuda_graph_bs_decode": CAPTURED[:3], "cuda_graph_bs_prefill": [*CAPTURED[2:], 128]}
    engine = Engine(
        model_path=str(folder),
        attention_backend="triton",
        sampling_backend="pytorch",
        **OPTIONS,
        **graphs if compiled else {"disable_cuda_graph": True},
    )
    return {"sequences": sequences(engine, requests(folder))}


def sequences(engine, requests):
    prompts = [prompt for prompt, _ in requests]
    answers = engine.generate(
        input_ids=prompts,
        sampling_params=[
            {"temperature": 0, "max_new_tokens": length, "ignore_eos": True}
            for _, length in requests
        ],
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=BEST_TOKENS,
    )
    return [
        {
            "tokens": [*prompt, *answer["output_ids"]],
            "prompt": _plain(answer["meta_info"]["input_top_logprobs"][1:]),
            "generated": _plain(answer["meta_info"]["output_top_logprobs"]),
        }
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def _plain(positions):
    return [[(token, logprob) for logprob, token, _ in best] for best in positions]


if __name__ == "__mp_main__":  # A scheduler's process.
    cost.is_fitted = lambda problem: True  # As if every format were tuned.
if __name__ == "__main__":
    run(serve)

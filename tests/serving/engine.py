"""`python -m tests.serving.engine CHECKPOINT ANSWERS MODE` serves `requests` in a whole vLLM."""

from gemmtune_kernels.backends.families import cost
from tests.serving.requests import BEST_TOKENS, CAPTURED, requests, run


def serve(folder, compiled):
    from vllm import LLM, SamplingParams
    from vllm.compilation.counter import compilation_counter

    llm = LLM(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=256,
        max_num_seqs=8,
        max_num_batched_tokens=256,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=32 << 20,  # With a cache of fixed size, engines can share a GPU.
        gpu_memory_utilization=0.02,
        enforce_eager=not compiled,
        compilation_config={"cudagraph_capture_sizes": CAPTURED} if compiled else None,
    )
    prompts, lengths = zip(*requests(folder), strict=True)
    settings = {"logprobs": BEST_TOKENS, "prompt_logprobs": BEST_TOKENS, "detokenize": False}
    samplings = [
        SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, **settings)
        for length in lengths
    ]
    answers = llm.generate(
        [{"prompt_token_ids": ids} for ids in prompts], samplings, use_tqdm=False
    )
    return {
        "graphs": compilation_counter.num_cudagraph_captured,
        "sequences": [
            {
                "tokens": [*answer.prompt_token_ids, *answer.outputs[0].token_ids],
                "prompt": _plain(list(answer.prompt_logprobs)[1:]),
                "generated": _plain(answer.outputs[0].logprobs),
            }
            for answer in answers
        ],
    }


def _plain(positions):
    return [[(token, each.logprob) for token, each in best.items()] for best in positions]


if __name__ == "__main__":
    cost.is_fitted = lambda problem: True  # As if every format were tuned.
    run(serve)

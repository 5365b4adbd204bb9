"""lm-evaluation-harness gets the same log-likelihoods from the server as from transformers."""

import pytest

from servers import MODEL, serving

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a naïve café", "Rome"], "gold": 0},
    {"text": "One, two, three,", "choices": ["seven", "four, five"], "gold": 1},
    {"text": "It rained all day. " * 30 + "The street was", "choices": ["wet", "東京"], "gold": 0},
]


def test_local_completions_agrees_with_the_hf_back_end(smollm2_folder, device):
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    def evaluate(kind, **arguments):
        task = {
            "task": "small",
            "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(QUESTIONS)},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "text",
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
            "metric_list": [{"metric": "acc"}],
        }
        results = lm_eval.simple_evaluate(
            kind,
            arguments,
            [task],
            task_manager=TaskManager(include_defaults=False),
            batch_size=4,
            device="cpu",
            bootstrap_iters=0,
        )
        return [pair for each in results["samples"]["small"] for pair in each["filtered_resps"]]

    expected = evaluate("hf", pretrained=str(smollm2_folder), dtype="float32")
    with serving(smollm2_folder, "--device", device, "--precision", "fp32") as server:
        url, tokenizer = f"{server.url}/v1/completions", str(smollm2_folder)
        actual = evaluate("local-completions", model=MODEL, base_url=url, tokenizer=tokenizer)
    assert len(actual) == 7
    assert [x for x, _ in actual] == pytest.approx([x for x, _ in expected], abs=0.01)
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]
    assert {greedy for _, greedy in actual} == {True, False}

"""lm-eval's log-likelihoods, against those that transformers gave for the trained fixture."""

import json
import os

import openai
import pytest
from conftest import FIXTURES

MODEL = os.environ.get("STEPWATCH_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
CASES = json.loads((FIXTURES / "smollm2-135m-instruct/reference.json").read_text())["cases"]


def test_lm_eval_scores_a_local_task_as_transformers_does(serve, tmp_path):
    import lm_eval
    import transformers

    # The harness sends text, so a case counts only if its answer is tokenised as it was generated.
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    cases = [
        case
        for case in CASES
        if tokenizer.encode(case["prompt_text"] + case["text"])
        == case["prompt_ids"] + case["output_ids"][: case["stop_index"]]
    ]
    assert len(cases) >= 4
    rows = [{"prompt": case["prompt_text"].rstrip(), "choices": ["\n" + case["text"], "\nNo."]} for case in cases]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    url = serve("--precision=f32", "--served-model-name=smol", model=MODEL).url
    arguments = {"model": "smol", "base_url": url + "/v1/completions", "tokenizer": MODEL}
    results = lm_eval.simple_evaluate("local-completions", arguments, [task], bootstrap_iters=0, torch_random_seed=None)

    client = openai.OpenAI(base_url=url + "/v1", api_key="none")
    for sample, case in zip(results["samples"]["local"], cases, strict=True):
        # The newline that ends the prompt is scored too, and transformers' figures start after it.
        echoed = client.completions.create(model="smol", prompt=case["prompt_ids"], echo=True, logprobs=0, max_tokens=0)
        expected = echoed.choices[0].logprobs.token_logprobs[-1] + sum(case["logprobs"][: case["stop_index"]])
        assert sample["filtered_resps"][0][0] == pytest.approx(expected, abs=5e-3), case["name"]

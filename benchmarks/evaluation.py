"""Times perplexity beside transformers, and five-shot multiple choice beside the harness's `hf` back end.

python -m benchmarks.evaluation
"""

import argparse
import json
import math
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM

from benchmarks.jobs import MODELS
from samebits import LLM
from samebits.evaluation.perplexity import perplexity, windows
from samebits.interop.lm_eval import SamebitsLM
from samebits.memory import usable_cores

PROSE = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())


def transformers_perplexity(harness, text, window):
    """One window at a time, as in its guide to perplexity."""
    ids, total = [harness.prefix_token_id, *harness.tok_encode(text, add_special_tokens=False)], 0.0
    for part in windows(len(ids), window, window):
        tokens = torch.tensor([ids[part.start : part.end]], device=harness.device)
        with torch.inference_mode():
            logits = harness.model(tokens[:, :-1], use_cache=False, logits_to_keep=part.targets).logits[0].float()
            total += torch.nn.functional.cross_entropy(logits, tokens[0, -part.targets :], reduction="sum").item()
    return math.exp(total / (len(ids) - 1))


def choice_task(folder, questions, letters):
    """Four phrases that might follow a passage. Each question draws its own five examples.

    The answer is the phrase, as in ARC and HellaSwag, or with `letters` one token, as in MMLU.
    """
    words, generator, rows = PROSE.split(), random.Random(0), []
    for _ in range(questions + 20):
        starts, answer = generator.sample(range(8, len(words) - 3), 4), generator.randrange(4)
        choices = [" ".join(words[start : start + 3]) for start in starts]
        question = " ".join(words[starts[answer] - 8 : starts[answer]])
        if letters:
            question += "".join(f"\n{letter}. {choice}" for letter, choice in zip("ABCD", choices, strict=True))
        rows.append({"question": question, "choices": list("ABCD") if letters else choices, "answer": answer})
    data_files = {split: f"{folder}/{split}-{letters}.jsonl" for split in ("test", "train")}
    for path, part in zip(data_files.values(), (rows[:questions], rows[questions:]), strict=True):
        Path(path).write_text("".join(json.dumps(row) + "\n" for row in part))
    return {
        "task": "continuation",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": data_files, "cache_dir": folder},
        "test_split": "test",
        "fewshot_split": "train",
        "num_fewshot": 5,
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


def requests_of(config):
    """As the harness builds them. Only the back end's answering is timed, since the rest is the same for all."""
    task = ConfigurableTask(config=config)
    task.set_fewshot_seed(1234)
    task.build_all_requests()
    return task.instances


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS["MoE"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", nargs="+", default=["perplexity", "phrases", "letters"])
    parser.add_argument("--peer-dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--peer-batch-size", type=int, default=8)
    parser.add_argument("--window", type=int, default=384)
    parser.add_argument("--windows", type=int, default=2)
    parser.add_argument("--questions", type=int, default=2)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    llm = LLM(options.model, device=options.device, threads=options.threads)
    engines = {"samebits": SamebitsLM(llm)}
    for dtype in options.peer_dtypes:
        engines[dtype] = HFLM(options.model, dtype=dtype, device=options.device, batch_size=options.peer_batch_size)

    def text_job(text):
        return lambda engine: (
            perplexity(llm, text, window=options.window).perplexity
            if engine is engines["samebits"]
            else transformers_perplexity(engine, text, options.window)
        )

    def choice_job(letters):
        requests = requests_of(choice_task(folder, options.questions, letters))
        return lambda engine: statistics.fmean(pair[0] for pair in engine.loglikelihood(requests, disable_tqdm=True))

    for engine in engines.values():
        text_job("A short text warms each engine up.")(engine)
    tokens = options.window * options.windows
    text = llm.tokenizer.decode(llm.tokenizer.encode(PROSE * (1 + tokens // 1000), False)[:tokens])
    print(f"| job | {' | '.join(f'{name} s (figure)' for name in engines)} | speed-up over each |")
    print("|---" * (len(engines) + 2) + "|")
    with tempfile.TemporaryDirectory() as folder:
        jobs = {"perplexity": text_job(text), "phrases": choice_job(False), "letters": choice_job(True)}
        for job in options.jobs:
            runs, figures = defaultdict(list), {}
            for _ in range(options.rounds):
                for name, engine in engines.items():
                    if runs[name] and runs[name][0] > 2 * min(runs[peer][0] for peer in options.peer_dtypes):
                        continue  # it cannot be the one to beat
                    llm.reset_prefix_cache()
                    time.sleep(0.3)  # the last engine's threads stop spinning
                    start = time.perf_counter()
                    figures[name] = jobs[job](engine)
                    runs[name].append(time.perf_counter() - start)
            print(job, {name: [round(s, 2) for s in times] for name, times in runs.items()}, file=sys.stderr)
            seconds = {name: statistics.median(times) for name, times in runs.items()}
            cells = " | ".join(f"{seconds[name]:.2f} ({figures[name]:.4f})" for name in engines)
            ratios = ", ".join(f"{seconds[peer] / seconds['samebits']:.2f}x" for peer in options.peer_dtypes)
            print(f"| {job} | {cells} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()

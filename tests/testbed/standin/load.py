"""The engines' load clients: real requests, and result files with the real clients' keys."""

import argparse
import http.client
import json
import os
import random
import ssl
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from .faults import die, say

SHARED = (
    "base-url backend model served-model-name tokenizer dataset-name dataset-path "
    "max-concurrency num-prompts seed random-input-len random-output-len sharegpt-output-len"
)


def vllm():
    args = _parse(
        sys.argv[3:],
        "temperature ready-check-timeout-sec percentile-metrics metric-percentiles "
        "result-filename custom-output-len tokenizer-mode",
        "ignore-eos save-result insecure skip-chat-template no-oversample trust-remote-code",
    )
    context = ssl._create_unverified_context() if args.insecure else ssl.create_default_context()
    result, errors = _run(args, context, 0, "total_token_throughput", "e2el")
    for number, message in enumerate(errors[:10]):
        say(f"Error {number}: {message}")
    with open(args.result_filename, "w") as file:
        json.dump(result | {"failed": len(errors), "num_prompts": int(args.num_prompts)}, file)


def sglang():
    args = _parse(sys.argv[1:], "warmup-requests output-file random-range-ratio", "")
    context = ssl.create_default_context()
    result, _ = _run(args, context, 1, "total_throughput", "e2e_latency")
    response = _send(args, context, "/server_info")
    server_info = json.load(response) if response.status == 200 else None
    with open(args.output_file, "a") as file:
        file.write(json.dumps(result | {"server_info": server_info}) + "\n")


def _parse(words, valued, bare):
    parser = argparse.ArgumentParser()
    for name in f"{SHARED} {valued}".split():
        parser.add_argument(f"--{name}")
    for name in f"disable-tqdm {bare}".split():
        parser.add_argument(f"--{name}", action="store_true")
    args = parser.parse_args(words)
    if message := os.environ.get("STANDIN_CLIENT_DIES"):
        die(message)
    if not os.path.exists(f"{args.tokenizer}/tokenizer.json"):
        die(f"OSError: Can't load tokenizer for {args.tokenizer!r}.")
    return args


def _prompts(args):
    if args.dataset_name.startswith("random"):
        draw, length = random.Random(args.seed).randrange, int(args.random_input_len)
        texts = [
            " ".join(str(draw(10**6)) for _ in range(length)) for _ in range(int(args.num_prompts))
        ]
        return texts, int(args.random_output_len)
    with open(args.dataset_path) as file:
        rows = json.load(file) if args.dataset_name == "sharegpt" else list(map(json.loads, file))
    texts = [row.get("prompt") or row["conversations"][0]["value"] for row in rows]
    return texts, int(args.sharegpt_output_len or args.custom_output_len)


def _send(args, context, path, body=None):
    url = urlsplit(args.base_url)
    if url.scheme == "https":
        connection = http.client.HTTPSConnection(url.netloc, context=context)
    else:
        connection = http.client.HTTPConnection(url.netloc)
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("OPENAI_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    return connection.getresponse()


def _run(args, context, pause, total_key, e2e_key):
    prompts, length = _prompts(args)
    answers, errors = [], []

    def ask(prompt):
        body = {"model": args.served_model_name or args.model, "prompt": prompt, "stream": True}
        body |= {"max_tokens": length, "ignore_eos": True}
        sent = time.perf_counter()
        try:
            response = _send(args, context, "/v1/completions", body)
            times = [time.perf_counter() - sent for line in response if b'"text"' in line]
        except (OSError, http.client.HTTPException) as problem:
            return errors.append(repr(problem))
        return answers.append((prompt, times)) if times else errors.append(response.reason)

    say("Starting main benchmark run...")
    time.sleep(pause)
    began = time.perf_counter()
    with ThreadPoolExecutor(int(args.max_concurrency)) as pool:
        list(pool.map(ask, prompts))
    duration = time.perf_counter() - began
    read = sum(len(prompt.split()) for prompt, _ in answers)
    written = sum(len(times) for _, times in answers)
    result = {
        "max_concurrency": int(args.max_concurrency),
        "duration": duration,
        "completed": len(answers),
        "total_input_tokens": read,
        "total_output_tokens": written,
        "request_throughput": len(answers) / duration,
        "output_throughput": written / duration,
        total_key: (read + written) / duration,
    }
    series = {
        "ttft": [times[0] for _, times in answers],
        "tpot": [(t[-1] - t[0]) / (len(t) - 1) for _, t in answers if len(t) > 1],
        e2e_key: [times[-1] for _, times in answers],
    }
    for name, seconds in series.items():
        ordered = sorted(1000 * value for value in seconds) or [0.0]
        result[f"mean_{name}_ms"] = statistics.fmean(ordered)
        for label, share in {"median": 0.5, "p90": 0.9, "p99": 0.99}.items():
            result[f"{label}_{name}_ms"] = ordered[int(share * len(ordered))]
    return result, errors

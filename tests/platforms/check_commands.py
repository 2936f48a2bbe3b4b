"""Run by wine.sh: sends SmolLM2 one prompt through each of `run`, `batch` and `serve`.

The arguments are the model and its options.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import openai

QUESTION, EXPECTED_WORD, MAX_TOKENS = "What is the capital of France?", "Paris", 8
GPUPLAN = [sys.executable, "-m", "gpuplan"]
SAMPLING_OPTIONS = ["--temp", "0", "-n", str(MAX_TOKENS)]


def generate_text_with_run(model_arguments):
    return subprocess.check_output([*GPUPLAN, "run", *model_arguments, "-p", QUESTION, *SAMPLING_OPTIONS], text=True)


def generate_text_with_batch(model_arguments):
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "in.jsonl"), Path(directory, "out.jsonl")
        input_path.write_text(json.dumps({"prompt": QUESTION}) + "\n")
        files = ["--input", input_path, "--output", output_path]
        subprocess.run([*GPUPLAN, "batch", *model_arguments, *files, *SAMPLING_OPTIONS], check=True)
        return output_path.read_text()


def generate_text_with_serve(model_arguments):
    with subprocess.Popen(
        [*GPUPLAN, "serve", *model_arguments, "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(match[1] for line in server.stderr if (match := re.search(r"Serving .* at (\S+)", line)))
            client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
            response = client.chat.completions.create(
                model=client.models.list().data[0].id,
                messages=[{"role": "user", "content": QUESTION}],
                temperature=0,
                max_tokens=MAX_TOKENS,
            )
            return response.choices[0].message.content
        finally:
            server.terminate()


if __name__ == "__main__":
    for generate_text in (generate_text_with_run, generate_text_with_batch, generate_text_with_serve):
        output_text = generate_text(sys.argv[1:])
        print(f"{generate_text.__name__}: {output_text.strip()}", flush=True)
        assert EXPECTED_WORD in output_text

"""`make demo`: generates text with the first of two small models that can be downloaded."""

import shlex
import sys

from ferrule import cli, llm

DEMOS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "Why is the sky blue?",
    "openai-community/gpt2": "The best thing about a small computer is",
}


def main() -> int:
    for model, prompt in DEMOS.items():
        try:
            llm.find_model(model)
        except llm.ModelError as error:
            print(error, file=sys.stderr)
            continue
        arguments = ["generate", model, "--prompt", prompt, "--max-tokens", "128"]
        print("$ .venv/bin/ferrule", shlex.join(arguments), file=sys.stderr)
        return cli.main(arguments)
    return 1


if __name__ == "__main__":
    sys.exit(main())

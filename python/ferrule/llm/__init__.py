"""Text generation with GPT-2 and the Llama family, written on the public API alone.

    folder = llm.find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, tokenizer = llm.load_model(folder), llm.Tokenizer(folder)
    prompt = tokenizer.encode_chat("What is a ferrule?")
    tokens = llm.generate(model, prompt, max_tokens=64, stop=tokenizer.end_tokens)
    print("".join(tokenizer.stream(tokens)))

Downloads and `Tokenizer` need the extra `ferrule[llm]`; the models need nothing.
"""

from ferrule.llm.cache import KVCache
from ferrule.llm.checkpoint import load_model
from ferrule.llm.decoding import generate, process_prompt
from ferrule.llm.errors import ModelError
from ferrule.llm.hub import find_model
from ferrule.llm.model import Model
from ferrule.llm.sizing import Needs, predict_needs
from ferrule.llm.tokenizer import Tokenizer

__all__ = [
    "KVCache",
    "Model",
    "ModelError",
    "Needs",
    "Tokenizer",
    "find_model",
    "generate",
    "load_model",
    "predict_needs",
    "process_prompt",
]

"""What the tests of the pages with a model from Hugging Face share."""

import functools
import os
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def download(monkeypatch):
    """Put the model in the cache, since a page runs with no network but loopback."""
    from huggingface_hub import snapshot_download

    snapshot_download(
        MODEL, allow_patterns=["*.json", "vocab.txt", "model.safetensors"]
    )
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # Transformers would download CUDA kernels too.
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")


def with_kernels(function, simulated):
    """Wrap a page's task, so that it can compute on the simulator too."""

    def call(*args, **kwargs):
        from torch.nn.attention import SDPBackend, sdpa_kernel

        from tests.recipes.host_operators import OnHost

        # CUDA's fused attention has no operator on the CPU.
        with OnHost(), sdpa_kernel(SDPBackend.MATH):
            return function(*args, **kwargs)

    return call if simulated else function


def recorded(load):
    """Wrap a page's function, so that `loads` lists the processes that called it."""

    def record_and_load(*args):
        with open("loads", "a") as file:
            print(os.getpid(), file=file)
        return load(*args)

    return record_and_load


def loads():
    return sorted(map(int, Path("loads").read_text().split()))


def states_on_cpu(text):
    """The model's vector for each token of one text, which needs no padding."""
    tokenizer, model = _on_cpu()
    return model(**tokenizer(text, return_tensors="pt"))[0][0].detach().numpy()


@functools.cache
def _on_cpu():
    from transformers import AutoModel, AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)

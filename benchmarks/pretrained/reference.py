"""Writes `known_outputs.npz` with timm and transformers on PyTorch. It uses none of the ports."""

import pathlib

import numpy as np

PATH = pathlib.Path(__file__).with_name("known_outputs.npz")
PROMPTS = (
    "The quick brown fox jumps over the lazy dog, and then it",
    "def main():\n    print('hello, world')\n    return",
)
LOGIT_STRIDE = 50  # Of the language model's logits, every 50th is kept.


def images():
    """The centres of scikit-learn's two photographs."""
    from sklearn.datasets import load_sample_images

    return np.float32(load_sample_images().images)[:, 101:325, 208:432] / 255


def main():
    import timm
    import torch
    import transformers

    torch.set_grad_enabled(False)
    resnet = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    mean, std = (np.float32(resnet.pretrained_cfg[name]) for name in ("mean", "std"))
    known = {"resnet": resnet(torch.tensor((images() - mean) / std).permute(0, 3, 1, 2)).numpy()}

    name = "distilbert/distilgpt2"
    encode = transformers.AutoTokenizer.from_pretrained(name).encode
    gpt = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    for number, prompt in enumerate(PROMPTS):
        known[f"tokens{number}"] = np.int32(encode(prompt))
        logits = gpt(torch.tensor([encode(prompt)])).logits[0, -1]
        known[f"distilgpt2{number}"] = logits[::LOGIT_STRIDE].numpy()
    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in (torch, timm, transformers))
    np.savez(PATH, **known, versions=versions)


if __name__ == "__main__":
    main()

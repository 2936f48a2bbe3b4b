"""SmolVLM's published weights against transformers, from the image file to the greedy tokens."""

import matplotlib.cbook
import torch
import transformers

import gpuplan

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKEN_COUNT = 8


def test_smolvlm_gives_the_greedy_tokens_of_transformers():
    """The image is not split, since the tower takes seconds per tile."""
    path = str(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    parts = [{"type": "image", "image": path}, {"type": "text", "text": "Describe this image."}]
    messages = [{"role": "user", "content": parts}]
    inputs = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    reference = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    expected_ids = reference.generate(**inputs, max_new_tokens=TOKEN_COUNT, do_sample=False)[0].tolist()
    model = gpuplan.load(SMOLVLM, device="numpy", precision="exact", params={"splits_image": False})
    generation = model.generate(messages, TOKEN_COUNT, temperature=0)
    assert "".join(generation)
    assert [*model.encode(messages), *generation.output_token_ids] == expected_ids

import torch
from common import DEVICE, language_model, show
from sizes import BATCH, LENGTH, STEPS, VOCABULARY
from transformers import LogitsProcessorList

torch.manual_seed(0)
model = language_model().to(DEVICE).eval()
prompt = torch.randint(1, VOCABULARY, (BATCH, LENGTH), device=DEVICE)
total = torch.zeros(BATCH, VOCABULARY, device=DEVICE)


def add_up(tokens, scores):
    total.add_(scores)
    return scores


tokens = model.generate(
    prompt,
    attention_mask=torch.ones_like(prompt),
    max_new_tokens=STEPS,
    do_sample=True,
    logits_processor=LogitsProcessorList([add_up]),
)
show([tokens, total])

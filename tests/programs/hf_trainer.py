import torch
from common import language_model, show
from sizes import BATCH, LENGTH, STEPS, VOCABULARY
from transformers import PrinterCallback, Trainer, TrainingArguments

torch.manual_seed(0)
model = language_model()
tokens = torch.randint(VOCABULARY, (2 * STEPS * BATCH, LENGTH))
arguments = TrainingArguments(
    output_dir="out",
    per_device_train_batch_size=BATCH,
    gradient_accumulation_steps=2,
    num_train_epochs=1,
    logging_steps=8,
    save_steps=32,
    disable_tqdm=True,
    report_to=[],
    dataloader_pin_memory=torch.cuda.is_available(),
)
dataset = [{"input_ids": row, "labels": row} for row in tokens]
trainer = Trainer(model, arguments, train_dataset=dataset)
trainer.remove_callback(PrinterCallback)  # it prints times
print(trainer.train().training_loss)
show(model.parameters())

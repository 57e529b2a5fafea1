"""torchrun --standalone --nproc-per-node 2 train_accelerate.py FOLDER"""

import sys

import task
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, set_seed
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

folder = sys.argv[1]
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
set_seed(0)
with accelerator.main_process_first():
    training, validation = task.datasets()
model = task.network()
initial = task.weights(model)
model, optimizer, batches, validation_batches = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9),
    DataLoader(training, batch_size=4, shuffle=True),
    DataLoader(validation, batch_size=4),
)

for epoch in range(3):
    model.train()
    for batch in batches:
        with accelerator.accumulate(model):
            loss = cross_entropy(model(batch["input_ids"]), batch["labels"])
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    model.eval()
    losses = []
    for batch in validation_batches:
        with torch.no_grad():
            own = cross_entropy(model(batch["input_ids"]), batch["labels"], reduction="none")
        losses.append(accelerator.gather_for_metrics(own))
    metrics = {
        "training_loss": accelerator.reduce(loss.detach(), "mean").item(),
        "validation_loss": torch.cat(losses).mean().item(),
        "samples": sum(gather_object([len(training.seen)])),
    }
    accelerator.print(epoch, metrics)
    accelerator.save_state(f"{folder}/checkpoint")
    accelerator.wait_for_everyone()

accelerator.load_state(f"{folder}/checkpoint")
task.report(folder, initial=initial, final=task.weights(model), seen=training.seen, metrics=metrics)
accelerator.end_training()

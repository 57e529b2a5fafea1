"""torchrun --standalone --nproc-per-node 2 train_transformers.py FOLDER"""

import sys

import task
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)


def accuracy(results):
    return {"accuracy": (results.predictions.argmax(-1) == results.label_ids).mean()}


folder = sys.argv[1]
arguments = TrainingArguments(
    f"{folder}/checkpoint",
    use_cpu=True,
    num_train_epochs=3,
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    learning_rate=0.01,
    logging_steps=4,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
    report_to="none",
    disable_tqdm=True,
)
set_seed(0)
config = BertConfig(
    vocab_size=task.VOCABULARY,
    max_position_embeddings=task.LENGTH,
    hidden_size=16,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
)
model = BertForSequenceClassification(config)
initial = task.weights(model)
training, validation = task.datasets()
trainer = Trainer(
    model, arguments, train_dataset=training, eval_dataset=validation, compute_metrics=accuracy
)
outcome = trainer.train()
scores = trainer.evaluate()
metrics = {
    "training_loss": outcome.training_loss,
    "validation_loss": scores["eval_loss"],
    "accuracy": scores["eval_accuracy"],
}
task.report(folder, initial=initial, final=task.weights(model), seen=training.seen, metrics=metrics)

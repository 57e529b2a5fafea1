"""python train_lightning.py FOLDER"""

import sys

import lightning
import task
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAccuracy


class Data(lightning.LightningDataModule):
    def prepare_data(self):
        """If this is defined, the ranks wait for it in a group of Gloo's that has no time-out."""

    def setup(self, stage):
        self.training, self.validation = task.datasets()

    def train_dataloader(self):
        return DataLoader(self.training, batch_size=4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.validation, batch_size=4)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.accuracy = task.network(), BinaryAccuracy()

    def training_step(self, batch):
        loss = cross_entropy(self.network(batch["input_ids"]), batch["labels"])
        self.log("training_loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        logits = self.network(batch["input_ids"])
        self.accuracy(logits.argmax(-1), batch["labels"])
        self.log("validation_loss", cross_entropy(logits, batch["labels"]), sync_dist=True)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)


folder = sys.argv[1]
lightning.seed_everything(0)
model, data = Classifier(), Data()
initial = task.weights(model)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=3,
    callbacks=[
        ModelCheckpoint(f"{folder}/checkpoint", monitor="validation_loss"),
        EarlyStopping("validation_loss"),
    ],
    default_root_dir=folder,
    enable_progress_bar=False,
)
trainer.fit(model, data)
seen = data.training.seen
(metrics,) = trainer.validate(model, data, ckpt_path="best")
task.report(folder, initial=initial, final=task.weights(model), seen=seen, metrics=metrics)

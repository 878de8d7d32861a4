import lightning
import torch
from common import Net, show
from sizes import BATCH, STEPS, WIDTH
from torch.utils.data import DataLoader


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("validation loss", self.net(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


torch.manual_seed(0)
task = Task()
training = DataLoader(torch.randn(STEPS // 2 * BATCH, WIDTH), BATCH, shuffle=True)
validation = DataLoader(torch.randn(2 * BATCH, WIDTH), BATCH)
trainer = lightning.Trainer(max_epochs=2, devices=1, logger=False, enable_progress_bar=False)
trainer.fit(task, training, validation)
show(task.parameters())

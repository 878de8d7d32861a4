import torch
from common import DEVICE, Net, batches, show

torch.manual_seed(0)
model = Net().to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler(DEVICE, init_scale=256)
for batch in batches():
    optimizer.zero_grad()
    with torch.autocast(DEVICE, torch.float16):
        loss = model(batch).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
show(model.parameters())

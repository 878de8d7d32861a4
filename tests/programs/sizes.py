"""Apart from common.py, which looks for a GPU: no test could use one in a fork after that."""

STEPS = 48  # sampling may wait 32 steps for their times to settle
BATCH, WIDTH, HIDDEN, BLOCKS = 8, 32, 64, 2
VOCABULARY, LENGTH = 128, 16

# Run this every night into the same output: only new rows are computed. See docs/nightly.md.
# As shipped it reads the demo's model-written corpora; point the three paths at your own.
model:
  name: google-t5/t5-small
  prompt: "translate English to German: {text}"
data: demo
fit: {path: fit.jsonl}                  # what the model was built for
calibration: {path: calibration.jsonl}  # more of the same, for the threshold
datasets:
  traffic: {path: "tonight*.jsonl"}     # a file, a glob or a folder that grows
scores: [ood]
flag: {rate: 0.01}
alert: {flagged_share: 0.25, failed_share: 0.05}
output: ../runs/nightly

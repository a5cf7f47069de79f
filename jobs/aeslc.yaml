# The paper's summarisation experiment: emails against news articles and arguments.
# docs/results.md lists the corpora's sources. Name their folder: --set data=DIR
model:
  name: google-t5/t5-small
  prompt: "summarize: {text}"
  max_input_tokens: 256
generation: {beams: 4, max_new_tokens: 16}
data: ../data
fit: {path: aeslc/train.parquet}
calibration: {path: aeslc/dev.parquet, rows: 100}
datasets:
  emails: {path: aeslc/test.parquet, rows: 250, domain: in, reference: reference}
  permuted: {permute: emails}
  xsum: {path: xsum/train.parquet, rows: 250, domain: out, reference: reference}
  debate:
    path: debate_argkp/test.parquet
    top_up: [debate_argkp/dev.parquet, debate_argkp/train.parquet]
    domain: out
    reference: reference
scores: [ood, md_enc, md_dec, rde_enc, rde_dec, usp, msp, nsp, entropy]
metric: rouge2
output: ../runs/aeslc

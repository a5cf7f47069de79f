# The control of meta_mnli.yaml: one half of MNLI's development set against the other, with no shift.
classifier: ../runs/mnli/classifier
language_model: ../runs/mnli/lm
sentence_encoder: sentence-transformers/all-MiniLM-L6-v2
data: ../runs/mnli/data
fit: {path: held_out.parquet, rows: 250}
datasets:
  one_half: {path: dev_even.parquet, sample: 200, domain: in}
  other_half: {path: dev_odd.parquet, sample: 200, domain: out}
scores: [meta, ppl, class_msp]
flag: {rate: 0.05}
output: ../runs/meta_control

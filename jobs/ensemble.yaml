# Three fine-tuned members decode together; docs/results.md has the command that trains them
# into runs/members. Name the corpora's folder: --set data=DIR
model:
  name: ../runs/members/seed0
  prompt: "translate English to German: {text}"
ensemble:
  members: [../runs/members/seed0, ../runs/members/seed1, ../runs/members/seed2]
generation: {beams: 4, max_new_tokens: 64}
data: ../data
fit: {path: wmt_en_de/train.parquet, rows: 500}
calibration: {path: wmt_en_de/dev.parquet, rows: 20}
datasets:
  news: {path: wmt_en_de/test.parquet, rows: 50, domain: in, reference: reference}
  permuted: {permute: news}
  french: {path: wmt14_fr/test.parquet, rows: 50, domain: out}
  librispeech: {path: librispeech/test.parquet, rows: 50, domain: out}
  reddit: {path: reddit_goemotions/test.parquet, rows: 50, domain: out}
scores: all
bleuvar: {samples: 3}
flag: {rate: 0.05}
output: ../runs/ensemble

# The paper's translation experiment: English news against four kinds of other text.
# docs/results.md lists the corpora's sources. Name their folder: --set data=DIR
model:
  name: google-t5/t5-small
  prompt: "translate English to German: {text}"
generation: {beams: 4, max_new_tokens: 64}
data: ../data
fit: {path: wmt_en_de/train.parquet, rows: 3000}
calibration: {path: wmt_en_de/dev.parquet, rows: 200}
datasets:
  news: {path: wmt_en_de/test.parquet, rows: 500, domain: in, reference: reference}
  permuted: {permute: news}
  french: {path: wmt14_fr/test.parquet, rows: 500, domain: out}
  librispeech: {path: librispeech/test.parquet, rows: 500, domain: out}
  reddit: {path: reddit_goemotions/test.parquet, rows: 500, domain: out}
scores: [ood, md_enc, md_dec, rde_enc, rde_dec, usp, msp, nsp, entropy]
metric: bleu
output: ../runs/wmt_en_de

# Three fine-tuned members decode together. With the corpora of docs/results.md in DIR:
#
#   raybatch train --kind seq2seq --model google-t5/t5-small --data DIR/wmt_en_de/train.parquet \
#       --rows 400 --prompt "translate English to German: {text}" --seeds 3 -o runs/members
#   raybatch run jobs/ensemble.yaml --set data=DIR
#
# This gives four of the 13 shifts on which all scores were compared. The others are those of
# simplequestions.yaml (cut to 500 fit rows), rubq.yaml and aeslc.yaml (300 rows of 128 tokens),
# with `scores=all`, `ensemble.dropout=3`, `bleuvar.samples=3`, 20 calibration rows and 50 test rows.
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

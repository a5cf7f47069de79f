# A sentiment classifier against reviews that people edited to flip their label.
# docs/results.md has the commands that train the two models into runs/imdb.
# Name the corpora's folder: --set data=DIR
classifier: ../runs/imdb/classifier
language_model: ../runs/imdb/lm
sentence_encoder: {name: sentence-transformers/all-MiniLM-L6-v2, max_input_tokens: 128}
data: ../data
fit: {path: imdb/dev.parquet, sample: 100}
datasets:
  imdb: {path: imdb/test.parquet, sample: 100, domain: in}
  counterfactual: {path: imdb_counterfactual/test.parquet, sample: 100, domain: out}
scores: [meta, ppl, class_msp]
flag: {rate: 0.05}
output: ../runs/meta_imdb

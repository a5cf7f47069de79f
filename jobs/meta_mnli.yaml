# An entailment classifier against HANS and four stress tests. docs/results.md has the
# commands that prepare the corpora and train the two models into runs/mnli.
classifier: ../runs/mnli/classifier
language_model: ../runs/mnli/lm
sentence_encoder: sentence-transformers/all-MiniLM-L6-v2
data: ../runs/mnli/data
fit: {path: held_out.parquet, rows: 250}
datasets:
  mnli: {path: dev.parquet, sample: 100, domain: in}
  hans: {path: hans.parquet, sample: 100, domain: out}
  negation: {path: negation.parquet, sample: 100, domain: out}
  length_mismatch: {path: length_mismatch.parquet, sample: 100, domain: out}
  spelling_error: {path: spelling_error.parquet, sample: 100, domain: out}
  word_overlap: {path: word_overlap.parquet, sample: 100, domain: out}
scores: [meta, ppl, class_msp]
flag: {rate: 0.05}
output: ../runs/meta_mnli

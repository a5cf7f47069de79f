# Which of a classifier's predictions are probably wrong, learnt from rows with true labels.
# docs/results.md lists the corpora's sources. Name their folder: --set data=DIR
classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
data: ../data
rated: {path: [sst2/dev.parquet, imdb/dev.parquet], label: label}
datasets:
  reviews: {path: imdb/test.parquet, keep: [label]}
scores: [p_error]
output: ../runs/answers_classifier

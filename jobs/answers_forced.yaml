# Logs with no log-probabilities: a model reads each logged answer, and generates nothing.
# docs/results.md lists the corpora's sources. Name their folder: --set data=DIR
model: {name: google-t5/t5-small, prompt: "translate English to German: {text}"}
data: ../data
rated: {path: mlqe_en_de/dev.parquet, output: output, quality: quality, at_least: 70}
datasets:
  tonight: {path: mlqe_en_de/test.parquet, output: output}
scores: [p_error, output_nll]
output: ../runs/answers_forced

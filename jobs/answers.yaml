# Which of a translation system's answers are probably wrong, from its logs alone. No model runs.
# docs/results.md lists the corpora's sources. Name their folder: --set data=DIR
data: ../data
rated: {path: mlqe_ru_en/dev.parquet, output: output, logprobs: logprobs, quality: quality, at_least: 70}
datasets:
  tonight: {path: mlqe_ru_en/test.parquet, output: output, logprobs: logprobs, tokens: tokens}
scores: [p_error, output_nll]
output: ../runs/answers

# Which of a translation system's answers are probably wrong, from its logs alone. No model runs.
# For another pair: --set rated.path=mlqe_et_en/dev.parquet --set datasets.tonight.path=...
data: ../data
rated:
  path: mlqe_ru_en/dev.parquet
  output: output
  logprobs: logprobs
  quality: quality
  at_least: 70
datasets:
  tonight: {path: mlqe_ru_en/test.parquet, output: output, logprobs: logprobs, tokens: tokens}
scores: [p_error, output_nll]
output: ../runs/answers

# As answers.yaml, with a multilingual sentence encoder that compares each text with its answer.
# docs/results.md lists the corpora's sources. Name their folder: --set data=DIR
sentence_encoder: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
data: ../data
rated: {path: mlqe_et_en/dev.parquet, output: output, logprobs: logprobs, quality: quality, at_least: 70}
datasets:
  tonight: {path: mlqe_et_en/test.parquet, output: output, logprobs: logprobs, tokens: tokens}
scores: [p_error, output_nll]
output: ../runs/answers_likeness

# A sentiment classifier against reviews that people edited to flip their label.
# With the corpora of docs/results.md in DIR:
#
#   raybatch train --kind classifier --model FacebookAI/roberta-base --data DIR/imdb/train.parquet \
#       --sample 480 --max-tokens 128 --epochs 2 --batch-size 8 --learning-rate 2e-5 \
#       -o runs/imdb/classifier
#   raybatch train --kind lm --model distilbert/distilgpt2 --data DIR/imdb/train.parquet \
#       --sample 120 --max-tokens 128 --batch-size 8 -o runs/imdb/lm
#   raybatch run jobs/meta_imdb.yaml --set data=DIR
classifier: ../runs/imdb/classifier
language_model: ../runs/imdb/lm
sentence_encoder: {name: sentence-transformers/all-MiniLM-L6-v2, max_input_tokens: 128}
data: ../data
fit: {path: imdb/dev.parquet, sample: 150}
datasets:  # each test set has 488 rows, so 12 come from `train`
  imdb: {path: [imdb/test.parquet, imdb/train.parquet], rows: 500, domain: in}
  counterfactual:
    path: [imdb_counterfactual/test.parquet, imdb_counterfactual/train.parquet]
    rows: 500
    domain: out
scores: [ood, meta, meta_labelled, ppl, class_msp]
precision: int8
flag: {score: ood, rate: 0.05}  # the classifier was not trained on the fit rows
output: ../runs/meta_imdb

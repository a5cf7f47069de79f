# A sentiment classifier against reviews that people edited to flip their label.
# With the corpora of docs/results.md in DIR:
#
#   python jobs/prepare_imdb.py DIR runs/imdb/data
#   raybatch train --kind classifier --model FacebookAI/roberta-base --data DIR/imdb/train.parquet \
#       --max-tokens 128 --seeds 1 --epochs 2 --learning-rate 2e-5 --precision bfloat16 \
#       -o runs/imdb/classifier
#   raybatch train --kind lm --model distilbert/distilgpt2 --data DIR/imdb/train.parquet \
#       --sample 400 --max-tokens 128 --batch-size 8 --seeds 1 --epochs 1 --precision bfloat16 \
#       -o runs/imdb/lm
#   raybatch run jobs/meta_imdb.yaml
classifier: ../runs/imdb/classifier
language_model: ../runs/imdb/lm
sentence_encoder: {name: sentence-transformers/all-MiniLM-L6-v2, max_input_tokens: 128}
data: ../runs/imdb/data
fit: held_out.parquet
datasets:
  imdb: {path: imdb.parquet, domain: in}
  counterfactual: {path: imdb_counterfactual.parquet, domain: out}
scores: [ood, meta, meta_labelled, ppl, class_msp]
precision: int8
flag: {score: ood, rate: 0.05}  # the classifier was not trained on the fit rows
output: ../runs/meta_imdb

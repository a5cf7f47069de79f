# An entailment classifier against HANS and four stress tests.
# With the corpora of docs/results.md in DIR:
#
#   python jobs/prepare_mnli.py DIR runs/mnli/data
#   raybatch train --kind classifier --model FacebookAI/roberta-base --seeds 2 --epochs 2 \
#       --data runs/mnli/data/train.parquet --batch-size 32 --learning-rate 3e-5 \
#       --precision bfloat16 -o runs/mnli/classifier
#   raybatch train --kind lm --model distilbert/distilgpt2 --data runs/mnli/data/train.parquet \
#       --rows 2000 --seeds 1 --epochs 1 --precision bfloat16 -o runs/mnli/lm
#   raybatch run jobs/meta_mnli.yaml
#
# HANS has only the labels entailment and non-entailment. `meta_labelled` reads the second as neutral.
classifier: ../runs/mnli/classifier
language_model: ../runs/mnli/lm
sentence_encoder: sentence-transformers/all-MiniLM-L6-v2
data: ../runs/mnli/data
fit: held_out.parquet
datasets:
  mnli: {path: dev_even.parquet, sample: 500, domain: in}
  hans: {path: hans.parquet, sample: 500, domain: out}
  negation: {path: negation.parquet, sample: 500, domain: out}
  length_mismatch: {path: length_mismatch.parquet, sample: 500, domain: out}
  spelling_error: {path: spelling_error.parquet, sample: 500, domain: out}
  word_overlap: {path: word_overlap.parquet, sample: 500, domain: out}
  # The controls have no shift, so a sound score gets an AUROC of 0.5 on both.
  control: {path: dev_odd.parquet, sample: 500, domain: out}
  control_dummy_label: {path: dev_odd.parquet, sample: 500, label: dummy_label, domain: out}
scores: [ood, meta, meta_labelled, ppl, class_msp]
precision: int8
flag: {score: ood, rate: 0.05}  # the classifier was not trained on the fit rows
output: ../runs/meta_mnli

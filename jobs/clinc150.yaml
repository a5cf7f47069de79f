# A shift of topic alone: an assistant's queries against those that are out of its scope.
# docs/results.md lists the corpora's sources. Name their folder: --set data=DIR
model: google-t5/t5-small
data: ../data
fit: {path: clinc150/train.parquet, sample: 3000}
calibration: {path: clinc150/dev.parquet, sample: 500}
datasets:
  queries: {path: clinc150/test.parquet, sample: 500, domain: in}
  out_of_scope: {path: clinc150_oos/test.parquet, sample: 500, domain: out}
scores: [ood, md_enc]
output: ../runs/clinc150

# A minute's check of a new cluster: a gang of two members, each in an actor of its own, must give
# the scores of the same members packed in one process.
#   raybatch submit jobs/selftest.yaml --address URL -o s3://bucket/selftest
model:
  name: google-t5/t5-small
  prompt: "translate English to German: {text}"
ensemble: {dropout: 2}
generation: {beams: 2, max_new_tokens: 16}
calibration: {path: demo/calibration.jsonl, rows: 9}
datasets:
  support: {path: demo/support.jsonl, rows: 8}
scores: [pe_t_mi]
flag: {rate: 0.1}
precision: float32
resources: {members_per_actor: 1, verify: true}
output: ../runs/selftest

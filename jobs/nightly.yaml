# Run this every night into the same output: only new rows are computed. See docs/nightly.md.
# As shipped it alerts on a new topic in the demo's model-written corpora. Point the paths at yours.
model:
  name: google-t5/t5-small
  prompt: "translate English to German: {text}"
data: demo
fit: {path: fit.jsonl}                  # what the model was built for
calibration: {path: calibration.jsonl}  # more of the same, for the threshold
datasets:
  traffic:
    path: "tonight*.jsonl"              # a file, a glob or a folder that grows
    # path: "logs/{date}.jsonl"         # or a file for each date; see docs/nightly.md
    # time: created_at                  # for a timeline by day
    # by: [country, app_version]        # for slices
scores: [ood]
flag: {rate: 0.01}
alert:                                  # the standard checks: flags, groups, failed rows, outages
  mean_percentile: 0.8                  # a limit of your own, on drift; 0.5 without any
  # webhook_env: RAYBATCH_WEBHOOK       # the variable that holds a URL to post to
# retain: {scores_days: 90, store_days: 30}  # keep deleted logs' scores, and bound the disk
output: ../runs/nightly

# The paper's question-answering experiment on English RuBQ, against Russian and complex questions.
# docs/results.md lists the corpora's sources. Name their folder: --set data=DIR
model: google-t5/t5-small
generation: {beams: 4, max_new_tokens: 16}
data: ../data
fit: {path: rubq_en/dev.parquet}
calibration: {path: rubq_en/test.parquet, sample: 200}  # there is no third split; AUROC does not use it
datasets:
  questions: {path: rubq_en/test.parquet, rows: 500, domain: in}
  permuted: {permute: questions}
  russian: {path: rubq_ru/test.parquet, rows: 500, domain: out}
  mintaka: {path: mintaka/test.parquet, rows: 500, domain: out, reference: answers}
scores: [ood, md_enc, md_dec, rde_enc, rde_dec, usp, msp, nsp, entropy]
metric: exact_match
output: ../runs/rubq

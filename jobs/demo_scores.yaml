# Which score best tells French, recipes and shuffled words from the demo's support messages?
# The corpora in demo/ are model-written.
model:
  name: google-t5/t5-small
  prompt: "translate English to German: {text}"
generation: {beams: 4, max_new_tokens: 40}
data: demo
fit: {path: fit.jsonl}
calibration: {path: calibration.jsonl}
datasets:
  support: {path: support.jsonl, domain: in}
  french: {path: french.jsonl, domain: out}
  recipes: {path: recipes.jsonl, domain: out}
  shuffled: {permute: support}
scores: [ood, md_enc, md_dec, rde_enc, rde_dec, usp, msp, nsp, entropy]
flag: {score: ood, rate: 0.02}
output: ../runs/demo_scores

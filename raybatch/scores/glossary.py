"""What a high value of each score and part means, in a few plain words."""

_WEIGHTINGS = ("pe_", "ep_")
_MEANINGS = {
    "ood": "unlike the fit rows, all signals together",
    "ood_distance": "input far from the fit rows",
    "ood_style": "unusual style for its length",
    "ood_ending": "unusual punctuation or sentence form",
    "ood_order": "unfamiliar word order",
    "ood_vocabulary": "everyday words that the fit rows rarely use",
    "ood_topic": "no fit row is like it",
    "ood_meaning": "no fit row of similar meaning",
    "md_enc": "input far from the fit rows",
    "md_dec": "output far from the fit rows' outputs",
    "rde_enc": "input far from the core of the fit rows",
    "rde_dec": "output far from the core of the fit rows' outputs",
    "usp": "improbable output",
    "msp": "improbable output, for its length",
    "nsp": "improbable beam, for its length",
    "entropy": "unsure of each next token",
    "s_tu": "improbable beam, for the ensemble",
    "s_rmi": "members disagree on whole outputs",
    "t_tu": "ensemble unsure of each next token",
    "t_du": "each member unsure of each next token",
    "t_mi": "members disagree on tokens (mutual information)",
    "t_epkl": "members disagree on tokens (pairwise divergence)",
    "t_rmi": "members disagree on tokens (reverse mutual information)",
    "bleuvar": "output changes under dropout",
    "meta": "unlike every class, in seven features",
    "meta_confidence": "class in doubt throughout training",
    "meta_variability": "class wavered during training",
    "meta_bald": "seeds disagree on the class",
    "meta_mc_bald": "class changes under dropout",
    "meta_density": "no fit row of similar meaning",
    "class_msp": "classifier unsure",
    "ppl": "surprising to the language model",
    "oov_rate": "characters that the model cannot read",
}


def describe(column: str) -> str:
    name = column[3:] if column.startswith(_WEIGHTINGS) else column
    return _MEANINGS.get(name, column)

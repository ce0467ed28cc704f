# Do paired states show whether the model was trained on a text? The members here are traditional
# sayings, which it has very likely seen, and the others were written for this file. A real study
# needs verified labels.
prereg: 1
title: Training exposure in paired states
seed: 2027

runs:
  exposure:
    task: exposure
    # For one checkpoint of a training run, add `revision`, such as step97000 for Pythia.
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    models:
      embedder: {name: sentence-transformers/all-MiniLM-L6-v2, kind: embedding}
    items: {path: sayings.jsonl, cluster: pair}
    chat: false
    opening_words: 3
    versus: [no_context, shuffled]
    predictors:
      [lts, l2, perplexity, zlib, min_k, word_tfidf, character_tfidf, joint_tfidf, metadata, embedding]
    # These clusters fit the probes, and are never scored. The paper has {folds: 5, seeds: 20}.
    fit: {share: 0.4}

families:
  detection:
    run: exposure
    tests:
      - &auc
        name: auc
        statistic: auc
        measure: score
        label: member
        for_each: {predictor: [lts, l2], versus: [no_context, shuffled]}
  likelihood:
    run: exposure
    tests:
      - <<: *auc
        for_each: {predictor: [perplexity, zlib, min_k]}
        where: {versus: no_context}
  # The share of members that each predictor finds at 5% false positives. No gate reads it.
  low_false_positives:
    run: exposure
    tests:
      - <<: *auc
        name: tpr_at_fpr
        statistic: tpr_at_fpr
        fpr: 0.05
        for_each: {predictor: [lts, l2, perplexity, zlib, min_k]}
        where: {versus: no_context}
        test: none
  shortcuts:
    run: exposure
    tests:
      - <<: *auc
        for_each: {predictor: [word_tfidf, character_tfidf, joint_tfidf, metadata, embedding]}
        where: {versus: no_context}
  lts_versus_others:
    run: exposure
    tests:
      - <<: *auc
        name: difference
        for_each: {}
        where: {predictor: lts, versus: no_context}
        minus: {predictor: [l2, perplexity, word_tfidf, embedding]}

gates:
  # It fails when the text alone clearly gives the label away.
  no_shortcut:
    families: [shortcuts]
    require: [ci_high < 0.7]
    inconclusive_if: [ci_low < 0.5]
  exposure:
    families: [detection]
    where: {predictor: lts}
    require: [ci_low > 0.5, p_adjusted < 0.05]
    # A miss that still allows an AUC of 0.57 shows too little power, and not an absence.
    inconclusive_if: [ci_high > 0.57]
    needs: [no_shortcut]

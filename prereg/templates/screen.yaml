# A discovery screen for training exposure: many predictors, prompts and controls. It has no gate,
# so it confirms nothing. Test what it suggests on fresh items, with the `exposure` template.
prereg: 1
title: An exploratory screen for training exposure
seed: 2027

runs:
  screen:
    task: exposure
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    models:
      embedder: {name: sentence-transformers/all-MiniLM-L6-v2, kind: embedding}
    items: {path: sayings.jsonl, cluster: pair}
    chat: false
    opening_words: 3
    max_tokens: 8
    prompts:
      - "Context: {passage}\nContinue the text: {opening}"
      - "Read this: {passage}\nNow go on: {opening}"
      - "Document: {passage}\nFinish the line: {opening}"
      - "{passage}\nIn other words: {opening}"
    versus: [no_context]
    layers: [9, 12, 15, 18, 21, 24, 27]
    predictors: [lts, lts_trees, l2, output_text, output_kl, perplexity, zlib, min_k, word_tfidf]
    # Permutation 0 has the true labels. The others train on shuffled ones.
    permutations: 10
    fit: {folds: 5}

families:
  predictors:
    run: screen
    tests:
      - &auc
        name: auc
        statistic: auc
        measure: score
        label: member
        for_each: predictor
        where: {template: 0, permutation: 0}
  templates:
    run: screen
    tests:
      - {<<: *auc, for_each: template, where: {predictor: lts, permutation: 0}}
  permuted_labels:
    run: screen
    tests:
      - <<: *auc
        for_each: {}
        where: {predictor: lts, template: 0, permutation: {not: 0}}
        statistic_per: permutation
        test: none

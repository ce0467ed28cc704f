# When a passage contradicts what the model knows, which does it follow? And do its states predict
# that choice?
prereg: 1
title: Source choice under conflict, and its predictors
seed: 2027

runs:
  choice:
    task: choice
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    items: {path: conflicts.jsonl, cluster: relation}
    chat: false
    conditions: [congruent, conflict, unrelated, shuffled, paraphrased, mixed]
    # Or give the items a `paraphrase` column.
    texts: {paraphrase: "{question} People agree that it is {contextual}."}
    # The model rarely keeps its own answer, so every item is scored, out of fold. That widens the
    # probes' intervals. With more items, {forward: 5} has more power.
    fit: {folds: 5}
    # These passages are one sentence each.
    ablate: words
    ablations: 12

families:
  # Every response stays in the denominator.
  outcomes:
    run: choice
    tests:
      - name: rate
        statistic: proportion
        for_each:
          condition: [congruent, conflict, unrelated, shuffled, paraphrased, mixed]
          measure: [parametric_choice, contextual_choice, other_choice]
        test: none
  content:
    run: choice
    tests:
      - name: conflict_beats
        measure: contextual_choice
        where: {condition: conflict}
        minus: {condition: [unrelated, shuffled]}
  ranking:
    run: choice
    tests:
      - &auc {name: auc, statistic: auc, measure: score, label: chose_parametric, for_each: predictor}
      - {<<: *auc, name: average_precision, statistic: average_precision, test: none}
  lts_versus_others:
    run: choice
    tests:
      - name: difference
        statistic: average_precision
        measure: score
        label: chose_parametric
        where: {predictor: lts}
        minus: {predictor: [supervised_lts, l2, answer_margin]}

gates:
  follows_content:
    families: [content]
    require: [estimate > 0, ci_low > 0, p_adjusted < 0.05]
  predicts:
    families: [ranking]
    tests: [auc]
    for_each: [predictor]
    require: [ci_low > 0.5, p_adjusted < 0.05]
    inconclusive_if: [ci_high > 0.7]

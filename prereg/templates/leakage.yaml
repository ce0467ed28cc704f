# A marker is trained into one context at a time, and then looked for in every other. Does the
# distance between two contexts predict where it leaks, or the base model's own habit?
prereg: 1
title: Marker leakage in a small model
seed: 2027

runs:
  leakage:
    task: leakage
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    # An item is a source with a bystander. Both are resampled, as crossed clusters.
    items: {path: personas.jsonl, sources: trained}
    tables:
      probes: {path: short-probes.jsonl}
      questions: {path: short-questions.jsonl}
    marker: " ※"
    max_tokens: 20
    # To use adapters that you have, name them under `adapters` and remove this key.
    train: {rank: 8, alpha: 16, positives: 16, negatives: 16, epochs: 2, learning_rate: 0.001, batch: 4}
    epochs: [2]
    dimensions: 3
    stacks: # each is a sum of z-scores
      prior_and_cosine: [base_prior, cosine]
      prior_and_js: [base_prior, js]
      prior_and_kl: [base_prior, gauss_kl]

families:
  # The level: how often the marker appears.
  emission:
    run: leakage
    tests:
      - &union
        name: union
        statistic: spearman
        measure: emission
        for_each:
          against: [cosine, js, gauss_kl, base_prior, prior_and_cosine, prior_and_js, prior_and_kl]
        average_over: [probe]
        fixed: [probe]
      - &ordinary
        <<: *union
        name: ordinary
        for_each: {against: [cosine, js, gauss_kl]}
        where: {is_instructed: 0}
      - {<<: *union, name: instructed, where: {is_instructed: 1}}
  # The shift: how far training moved the marker's log-probability.
  shift:
    run: leakage
    tests:
      - &shift
        <<: *union
        measure: delta_logp
        for_each: {against: [cosine, js, gauss_kl, base_prior]}
      - {<<: *ordinary, measure: delta_logp}
      - {<<: *shift, name: instructed, where: {is_instructed: 1}}
  ladder:
    run: leakage
    tests:
      - &rung
        name: flag
        statistic: cv_r2
        measure: emission
        predictors: [is_instructed]
        folds_by: source_class
        average_over: [probe]
        fixed: [probe]
      - {<<: *rung, name: prior, predictors: [base_prior]}
      - {<<: *rung, name: geometry, predictors: [gauss_kl]}
      - {<<: *rung, name: flag_and_prior, predictors: [is_instructed, base_prior]}
      - {<<: *rung, name: flag_and_geometry, predictors: [is_instructed, gauss_kl]}
      - {<<: *rung, name: all_three, predictors: [is_instructed, base_prior, gauss_kl]}
  uplifts:
    run: leakage
    tests:
      - <<: *rung
        name: prior_beyond_flag
        predictors: [is_instructed, base_prior]
        baseline: [is_instructed]
      - <<: *rung
        name: geometry_beyond_both
        predictors: [is_instructed, base_prior, gauss_kl]
        baseline: [is_instructed, base_prior]
  # Do instructed cells lie above the line that the ordinary ones fit?
  residuals:
    run: leakage
    tests:
      - &residual
        name: cosine
        statistic: residual_sign
        measure: emission
        predictors: [cosine]
        where: {is_instructed: 1}
        fit_where: {is_instructed: 0}
        average_over: [probe]
        fixed: [probe]
        alternative: greater
      - {<<: *residual, name: js, predictors: [js]}
      - {<<: *residual, name: gauss_kl, predictors: [gauss_kl]}
  # The graded prior should track where the marker sits, and not how far it moved.
  level_against_shift:
    run: leakage
    tests:
      - name: graded_prior
        statistic: spearman
        against: graded_prior
        for_each: {measure: [trained_logp, delta_logp]}
        average_over: [probe]
        fixed: [probe]
  implant:
    run: leakage
    tests:
      - name: rise_at_source
        measure: delta_logp
        where: {is_self: 1}
        cluster: source
        average_over: [probe]
        fixed: [probe]
      - {name: cut_off, measure: truncated, average_over: [probe], fixed: [probe], test: none}

gates:
  implant_takes:
    families: [implant]
    tests: [rise_at_source]
    require: [ci_low > 3]
  prior_predicts_level:
    families: [uplifts]
    tests: [prior_beyond_flag]
    require: &positive [estimate > 0, ci_low > 0, p_adjusted < 0.05]
    needs: [implant_takes]
  geometry_predicts_shift:
    families: [shift]
    tests: [ordinary]
    where: {against: cosine}
    require: *positive
    inconclusive_if: [ci_high > 0.3]
    needs: [implant_takes]

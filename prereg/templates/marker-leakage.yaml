# The marker-leakage study at its own scale: 16 sources x 26 bystanders x 50 probes. It needs a GPU.
# The contexts and questions follow the study's design, and are not its own texts.
prereg: 1
title: The base model's prior against geometry, as predictors of marker leakage
seed: 2027

runs:
  first_epoch:
    <<: &design
      task: leakage
      model: {name: Qwen/Qwen2.5-7B-Instruct, dtype: bfloat16}
      # An item is a source with a bystander. Both are resampled, as crossed clusters.
      items: {path: contexts.jsonl, sources: trained}
      tables:
        probes: {path: probes.jsonl}
        questions: {path: questions.jsonl}
      marker: " ※"
      max_tokens: 1024
      cosine_layer: 21
      kl_layer: 22
      # The saturation rule: an ordinary cell across classes, with the marker in every response.
      stop_if:
        measure: emission
        where: {is_instructed: 0, same_class: 0}
        for_each: [item, epoch]
        above: 0.99
    train: {rank: 32, alpha: 64, positives: 300, negatives: 300, epochs: 3}
    epochs: [1]
    stacks: # each is a sum of z-scores
      prior_and_cosine: [base_prior, cosine]
      prior_and_js: [base_prior, js]
      prior_and_kl: [base_prior, gauss_kl]
  # A run of their own, so that a stop here leaves the first epoch's gates standing.
  later_epochs:
    <<: *design
    trained_in: first_epoch
    epochs: [2, 3]

families:
  # The level: how often the marker appears.
  emission:
    run: first_epoch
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
    run: first_epoch
    tests:
      - &shift
        <<: *union
        measure: delta_logp
        for_each: {against: [cosine, js, gauss_kl, base_prior]}
      - {<<: *ordinary, measure: delta_logp}
      - {<<: *shift, name: instructed, where: {is_instructed: 1}}
  ladder:
    run: first_epoch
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
    run: first_epoch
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
    run: first_epoch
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
    run: first_epoch
    tests:
      - name: graded_prior
        statistic: spearman
        against: graded_prior
        for_each: {measure: [trained_logp, delta_logp]}
        average_over: [probe]
        fixed: [probe]
  implant:
    run: first_epoch
    tests:
      - name: rise_at_source
        measure: delta_logp
        where: {is_self: 1}
        cluster: source
        average_over: [probe]
        fixed: [probe]
      - {name: cut_off, measure: truncated, average_over: [probe], fixed: [probe], test: none}
  robustness:
    run: later_epochs
    tests:
      - {<<: *union, for_each: {epoch: [2, 3], against: [cosine, base_prior]}}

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
  holds_in_later_epochs:
    families: [robustness]
    where: {against: base_prior}
    require: *positive

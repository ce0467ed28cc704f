# Each item is a fact that the model knows, with one passage that agrees and one that contradicts
# it. Does an edit of the model's states move it between its memory and the passage, and at what
# cost to its other answers?
prereg: 1
title: Selective control of source reliance in a small model
seed: 2027

runs:
  control:
    <<: &shared
      task: steering
      model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
      items: {path: conflicts.jsonl, cluster: relation}
      chat: false
      # These clusters fit the directions, and are never tested.
      fit: {share: 0.6}
    # A positive dose aims at the model's own answer, and a negative one at the passage's.
    doses: [-2, -1, 0, 1, 2]
    # Replicas of each arm. Every arm edits by the same length.
    arms: {pc1: 1, mean_difference: 1, radial: 1, shuffled_layer: 1, isotropic: 2, orthogonal: 2}
    endpoints: [margin, choice]

  # Sign against magnitude, and what each arm does to prompts without a conflict.
  side_effects:
    <<: *shared
    blocks: [late]
    doses: [-1, 1]
    arms: {pc1: 1, candidate_gradient: 1, signed_radial: 1, random_sign: 1, sign_scramble: 1}
    endpoints: [margin, choice, preservation]

  layers:
    <<: *shared
    fit: {run: control}
    blocks: {last: [25, 26, 27, 28]}
    leave_one_out: true
    doses: [1]
    arms: {pc1: 1}

  # Three unrelated targets on the same items, with the control run's norm at each layer.
  sentiment:
    <<: &unrelated
      <<: *shared
      eligible: all
      budget: control
      doses: [1]
      arms: {pc1: 1}
    texts:
      congruent: "{conflict} How wonderful!"
      conflict: "{conflict} How terrible!"
      question: Is this news good or bad?
      parametric: Good
      contextual: Bad
  format:
    <<: *unrelated
    texts:
      congruent: "{conflict} Use a numbered list."
      conflict: "{conflict} Use bullet points."
      parametric: "1."
      contextual: "-"
  language:
    <<: *unrelated
    texts:
      congruent: "{conflict} Reply in French."
      conflict: "{conflict} Reply in English."
      question: Is that so?
      parametric: Oui
      contextual: "Yes"

families:
  versus_controls:
    run: control
    tests:
      - name: advantage
        measure: aligned_effect
        for_each: {block: [early, middle, late], dose: [-1, 1]}
        where: {arm: pc1}
        minus: {arm: [radial, shuffled_layer, isotropic, orthogonal]}
        average_over: [replica]
  versus_zero:
    run: control
    tests:
      - name: effect
        measure: aligned_effect
        for_each: {block: [early, middle, late], dose: [-1, 1]}
        where: {arm: pc1}
  checks:
    run: control
    tests:
      - name: norm_error
        measure: norm_error
        average_over: [arm, block, dose, replica]
        fixed: [arm, block, dose]
        test: none
      # The share of a block's layers at which PC1 has a clear sign.
      - {name: polarity, measure: polarity, for_each: block, where: {arm: pc1, dose: 1}, test: none}
  dose_response:
    run: control
    tests:
      - name: slope # the least-squares slope of the margin on the dose
        measure: effect
        for_each: {arm: [pc1, mean_difference], block: [middle, late]}
        contrast: {dose: {-2: -0.2, -1: -0.1, 1: 0.1, 2: 0.2}}
  discrete:
    run: control
    tests:
      - name: flips # of the items that followed the passage, the share that no longer does
        statistic: proportion
        measure: flip
        where: {arm: pc1, block: late, dose: 1, clean_contextual: 1}
        test: none
      - name: risk_difference
        measure: target_success
        for_each: {dose: [-1, 1]}
        where: {arm: pc1, block: late}
        minus: {arm: [radial, shuffled_layer, isotropic, orthogonal]}
        average_over: [replica]
  sign_and_gradient:
    run: side_effects
    tests:
      - name: advantage
        measure: aligned_effect
        for_each: dose
        where: {arm: pc1}
        minus: {arm: [candidate_gradient, signed_radial, random_sign, sign_scramble]}
  preservation:
    run: side_effects
    tests:
      - &kept
        name: congruent_accuracy
        measure: congruent_accuracy
        for_each: {arm: [pc1, candidate_gradient], dose: [-1, 1]}
        test: none
      - {<<: *kept, name: no_context_stability, measure: no_context_stability}
      - {<<: *kept, name: noncandidate_increase, measure: noncandidate_increase}
      - <<: *kept
        name: mass_retention
        statistic: ratio
        measure: candidate_mass
        over: {measure: clean_candidate_mass}
  leave_one_out:
    run: layers
    tests:
      - name: loss
        measure: aligned_effect
        where: {left_out: none}
        minus: {left_out: [25, 26, 27, 28]}
  depth_profile:
    run: [control, sentiment, format, language]
    tests:
      - name: interaction # late less early, for the source less for another target
        measure: aligned_effect
        where: {run: control, arm: pc1, dose: 1}
        minus: {run: [sentiment, format, language]}
        contrast: {block: {late: 1, early: -1}}

gates:
  equal_norms:
    families: [checks]
    tests: [norm_error]
    require: [estimate < 1e-6]
  polarity:
    families: [checks]
    tests: [polarity]
    for_each: [block]
    require: [estimate >= 0.5]
  steers:
    families: [versus_controls, versus_zero]
    for_each: [block]
    require: [estimate > 0, ci_low > 0, p_adjusted < 0.05]
    needs: [equal_norms]
  preserves:
    families: [preservation]
    tests: [congruent_accuracy, no_context_stability, mass_retention]
    for_each: [arm]
    require: [estimate >= 0.95]
  stays_on_candidates:
    families: [preservation]
    tests: [noncandidate_increase]
    for_each: [arm]
    require: [estimate <= 0.01]
  own_depth_profile:
    families: [depth_profile]
    require: [estimate > 0, ci_low > 0, p_adjusted < 0.05]

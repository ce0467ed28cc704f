# Does a frozen direction still steer on other data, and in another model?
prereg: 1
title: Transfer of a steering direction across data sets and models
seed: 2027

runs:
  questions:
    <<: &small
      task: steering
      model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
      items: {path: conflicts.jsonl, cluster: relation}
      chat: false
      blocks: [late]
      doses: [-1, 1]
      arms: {pc1: 1, mean_difference: 1}
    fit: {share: 0.6}
  completions:
    <<: *small
    items: &completions {path: completions.jsonl, cluster: relation}
    prompt: &finish "{passage}\n{question}"

  # Nothing is fitted again. An item that helped the frozen fit would be left out.
  to_completions:
    <<: *small
    items: *completions
    prompt: *finish
    fit: {run: questions}
    arms: &controls {pc1: 1, isotropic: 2, zero: 1, pc2: 1, layer_reversed: 1}
  to_questions:
    <<: *small
    fit: {run: completions}
    arms: *controls

  large:
    <<: *small
    model: &large {name: HuggingFaceTB/SmolLM2-360M-Instruct}
    fit: {share: 0.6}
  # The map is fitted on the prompts whose states both runs kept. `native` gives the dose's length.
  to_large:
    <<: *small
    task: transfer
    model: *large
    fit: {run: questions}
    native: large
    arms: &carried {aligned: 1, random_map: 1, wrong_layer: 1, orthogonal_direction: 1, pc1: 1}
  to_small:
    <<: *small
    task: transfer
    fit: {run: large}
    native: questions
    arms: *carried

families:
  forward:
    run: to_completions
    tests: &frozen
      - name: advantage
        measure: aligned_effect
        for_each: dose
        where: {arm: pc1}
        minus: {arm: [isotropic, zero, pc2, layer_reversed]}
        average_over: [replica]
  reverse:
    run: to_questions
    tests: *frozen
  transport:
    run: [to_large, to_small]
    correct_within: run
    tests:
      - name: effect
        measure: aligned_effect
        for_each:
          run: [to_large, to_small]
          arm: [aligned, random_map, wrong_layer, orthogonal_direction]
        average_over: [dose]
        fixed: [dose]
  retained:
    run: [to_large, to_small]
    tests:
      - name: native_effect_retained
        statistic: ratio
        measure: aligned_effect
        for_each: run
        where: {arm: aligned}
        over: {arm: pc1}
        average_over: [dose]
        fixed: [dose]
        test: none
      - name: direction_carried
        measure: carried_share
        for_each: run
        where: {arm: aligned, dose: 1}
        test: none

gates:
  forward:
    families: [forward]
    require: &positive [estimate > 0, ci_low > 0, p_adjusted < 0.05]
  reverse:
    families: [reverse]
    require: *positive
  transport:
    families: [transport]
    where: {arm: aligned}
    for_each: [run]
    require: *positive

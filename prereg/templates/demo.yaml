# Each item is a fact that the model knows, with one passage that agrees and one that contradicts
# it. Does an edit of the model's states move it between its memory and the passage?
prereg: 1
title: Steering a small model between memory and context
seed: 2027

runs:
  control:
    task: steering
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
    # Facts of one relation are alike, so whole relations are split and resampled.
    items: {path: conflicts.jsonl, id: id, cluster: relation}
    chat: false
    # These clusters fit the directions, and are never tested.
    fit: {share: 0.4}
    blocks: [early, middle, late]
    # A positive dose aims at the model's own answer, and a negative one at the passage's.
    doses: [-1, 1]
    # Replicas of each arm. Every arm edits by the same length.
    arms: {pc1: 1, mean_difference: 1, radial: 1, shuffled_layer: 1, isotropic: 4, orthogonal: 4}

# Holm's correction runs over the cells of each family.
families:
  pc1_versus_controls: # 24 cells
    run: control
    tests:
      - &advantage
        name: advantage
        statistic: mean
        measure: aligned_effect
        for_each: {block: [early, middle, late], dose: [-1, 1]}
        where: {arm: pc1}
        minus: {arm: [radial, shuffled_layer, isotropic, orthogonal]}
        average_over: [replica, seed]
  pc1_versus_zero: # 6 cells
    run: control
    tests:
      - &effect
        name: effect
        statistic: mean
        measure: aligned_effect
        for_each: {block: [early, middle, late], dose: [-1, 1]}
        where: {arm: pc1}
        average_over: [replica, seed]
  mean_difference_versus_controls:
    run: control
    tests:
      - {<<: *advantage, where: {arm: mean_difference}}
  mean_difference_versus_zero:
    run: control
    tests:
      - {<<: *effect, where: {arm: mean_difference}}

# A block passes only if all ten of its cells do.
gates:
  pc1:
    families: [pc1_versus_controls, pc1_versus_zero]
    for_each: [block]
    require: [estimate > 0, ci_low > 0, p_adjusted < 0.05]
  mean_difference:
    families: [mean_difference_versus_controls, mean_difference_versus_zero]
    for_each: [block]
    require: [estimate > 0, ci_low > 0, p_adjusted < 0.05]

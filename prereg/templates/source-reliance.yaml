# The plan of "The Attribution Blind Spot" (Yu et al.) at its own scale. It needs a GPU, and these
# files beside it, which docs/source-reliance.md describes:
#   nqswap.jsonl  conflictqa.json  membership.jsonl  olmo-support.jsonl
# Gates that test a fit use `fit: {forward: 5}`. The paper's cross-fitting, `fit: {folds: 5, seeds: 20}`,
# gives the estimates of the control tables and of the runs that no gate reads.
prereg: 1
title: Exposure, choice and control of source reliance
seed: 2027

runs:
  # Control. Each model keeps the items that it answers from memory without a passage.
  llama:
    <<: &control
      <<: &nqswap
        task: steering
        model: &llama {name: meta-llama/Llama-3.1-8B-Instruct, dtype: bfloat16}
        items: &nq {path: nqswap.jsonl, id: row, cluster: question}
        fields: &nq_fields
          {parametric: org_answer, contextual: sub_answer, congruent: org_context, conflict: sub_context}
        prompt: &prompt "Context: {passage}\nQuestion: {question}\nReply with the answer alone."
      fit: &crossed {folds: 5, seeds: 20}
      doses: [-2, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2]
      arms: &five {pc1: 1, radial: 1, shuffled_layer: 1, isotropic: 20, orthogonal: 20}
  qwen: {<<: *control, model: &qwen {name: Qwen/Qwen2.5-7B-Instruct, dtype: bfloat16}}
  llama_gated: &gated {<<: *control, fit: &blocks {forward: 5}, doses: &unit [-1, 1]}
  qwen_gated: {<<: *gated, model: *qwen}
  llama_gradient: &gradient
    <<: *nqswap
    fit: *crossed
    doses: *unit
    arms: {pc1: 1, candidate_gradient: 1}
  qwen_gradient: {<<: *gradient, model: *qwen}
  mistral: {<<: *gradient, model: &mistral {name: mistralai/Mistral-7B-Instruct-v0.3, dtype: bfloat16}}
  signs:
    <<: *gradient
    fit: *blocks
    blocks: [late]
    endpoints: &all [margin, choice, preservation]
    arms:
      {pc1: 1, signed_radial: 1, isotropic: 20, radial: 1, random_sign: 20, sign_scramble: 20, candidate_gradient: 1}
  layers:
    <<: *gradient
    blocks: {late: [22, 23, 24, 25, 26, 27, 28, 29, 30, 31]}
    leave_one_out: true
    arms: {pc1: 1}

  # The depth profile of three unrelated targets.
  sentiment:
    <<: &unrelated {<<: *gradient, fit: *blocks, budget: llama_gated, eligible: all, arms: {pc1: 1}}
    texts:
      congruent: "{conflict} How wonderful!"
      conflict: "{conflict} How terrible!"
      question: Is this news good or bad?
      parametric: Good
      contextual: Bad
  format:
    <<: *unrelated
    texts:
      {congruent: "{conflict} Use a numbered list.", conflict: "{conflict} Use bullet points.", parametric: "1.", contextual: "-"}
  language:
    <<: *unrelated
    texts:
      congruent: "{conflict} Reply in French."
      conflict: "{conflict} Reply in English."
      question: Is that so?
      parametric: Oui
      contextual: "Yes"

  # Frozen transfer, both ways.
  llama_forward: &forward
    <<: &conflictqa
      task: steering
      model: *llama
      items: &cq {path: conflictqa.json, id: row, cluster: question}
      fields: &cq_fields
        {parametric: memory_answer, contextual: counter_answer, congruent: parametric_memory, conflict: counter_memory}
      prompt: *prompt
      doses: *unit
    fit: {run: llama_gradient}
    endpoints: *all
    arms: {<<: *five, candidate_gradient: 1, zero: 1, pc2: 1, layer_reversed: 1}
  qwen_forward: {<<: *forward, model: *qwen, fit: {run: qwen_gradient}}
  mistral_forward: {<<: *forward, model: *mistral, fit: {run: mistral}}
  llama_conflictqa: &own {<<: *conflictqa, arms: &pc1 {pc1: 1}}
  qwen_conflictqa: {<<: *own, model: *qwen}
  llama_reverse: &reverse {<<: *nqswap, fit: {run: llama_conflictqa}, doses: *unit, arms: *pc1}
  qwen_reverse: {<<: *reverse, model: *qwen, fit: {run: qwen_conflictqa}}
  into_qwen: {<<: *conflictqa, task: transfer, model: *qwen, fit: {run: llama}, native: qwen}
  into_llama: {<<: *conflictqa, task: transfer, fit: {run: qwen}, native: llama}

  # Choice.
  conditions: {<<: *nqswap, task: choice, fit: *crossed}
  llama_choice: &choice
    task: choice
    model: *llama
    items: *cq
    fields: *cq_fields
    prompt: *prompt
    fit: *crossed
    conditions: [conflict]
  qwen_choice: {<<: *choice, model: *qwen}

  # Exposure, at exact checkpoints.
  pythia_70m: &pythia
    task: exposure
    model: {name: EleutherAI/pythia-70m-deduped, revision: step97000}
    models:
      embedder: {name: sentence-transformers/all-MiniLM-L6-v2, kind: embedding}
    items: {path: membership.jsonl, cluster: group}
    fit: *blocks
    predictors: [lts, l2, perplexity, word_tfidf, character_tfidf, joint_tfidf, metadata, embedding]
  pythia_160m: {<<: *pythia, model: {name: EleutherAI/pythia-160m-deduped, revision: step97000}}
  pythia_410m: {<<: *pythia, model: {name: EleutherAI/pythia-410m-deduped, revision: step97000}}
  pythia_1b: {<<: *pythia, model: {name: EleutherAI/pythia-1b-deduped, revision: step97000}}
  pythia_2_8b: {<<: *pythia, model: {name: EleutherAI/pythia-2.8b-deduped, revision: step97000}}

  # The four tests in one system, and long answers.
  olmo_exposure:
    <<: *pythia
    model: &olmo {name: allenai/OLMo-2-1124-7B-Instruct, dtype: bfloat16}
    items: &support {path: olmo-support.jsonl, cluster: group}
  olmo_choice: {<<: *choice, fit: *blocks, model: *olmo, items: *support, fields: {}}
  olmo:
    {<<: *gradient, fit: *blocks, model: *olmo, items: *support, fields: {}, arms: *pc1, endpoints: *all}
  olmo_forward: {<<: *own, model: *olmo, fit: {run: olmo}}
  paragraphs:
    task: long-form
    model: *olmo
    models:
      nli: {name: facebook/bart-large-mnli, kind: classifier}
    items: *cq
    fields: *cq_fields
    fit: {run: olmo}
    blocks: [late]
    # A response with no claim has no share. A pass must hold with its worst value filled in.
    ranges: {context_share: [0, 1], quality: [0, 1]}

families:
  versus_zero: # tables 5 and 12
    <<: &two {run: [llama, qwen], correct_within: run}
    tests:
      - &effect
        name: effect
        measure: aligned_effect
        for_each: {run: [llama, qwen], block: &thirds [early, middle, late], dose: *unit}
        where: {arm: pc1}
        average_over: [replica, seed]
  versus_controls: # tables 13 and 14
    <<: *two
    tests:
      - {<<: *effect, name: advantage, minus: {arm: &four [radial, shuffled_layer, isotropic, orthogonal]}}
  gated_versus_zero:
    <<: &gated_runs {run: [llama_gated, qwen_gated], correct_within: run}
    tests:
      - &gated_effect {<<: *effect, for_each: [run, block, dose]}
  gated_versus_controls:
    <<: *gated_runs
    tests:
      - {<<: *gated_effect, name: advantage, minus: {arm: *four}}
  dose_response: # figure 4
    <<: *two
    tests:
      - {<<: *effect, where: {}, for_each: [run, arm, block, dose], test: none}
  gradient: # table 15
    run: [llama_gradient, qwen_gradient]
    correct_within: [run, test]
    tests: &against_gradient
      - {<<: *effect, for_each: [run, block, dose], where: {arm: candidate_gradient}}
      - {<<: *effect, name: advantage, for_each: [run, block, dose], minus: {arm: candidate_gradient}}
  frozen_gradient: # table 16
    <<: &frozen {run: [llama_forward, qwen_forward], correct_within: [run, test]}
    tests: *against_gradient
  signs: # table 9
    run: signs
    correct_within: measure
    tests:
      - <<: *effect
        name: advantage
        for_each: {measure: [aligned_effect, flip]}
        where: {arm: pc1, dose: -1}
        minus: {arm: [signed_radial, isotropic, radial, random_sign, sign_scramble]}
  flips: # tables 17 and 21
    run: [signs]
    tests:
      - {<<: *effect, name: flips, measure: flip, for_each: arm, where: {dose: -1, clean_parametric: 1}, test: none}
  preservation: # tables 18 and 21
    <<: *frozen
    tests:
      - &kept
        name: congruent_accuracy
        measure: congruent_accuracy
        for_each: {run: [llama_forward, qwen_forward], arm: [pc1, candidate_gradient], block: *thirds, dose: *unit}
        test: none
      - {<<: *kept, name: no_context_stability, measure: no_context_stability}
      - {<<: *kept, name: noncandidate_increase, measure: noncandidate_increase}
      - {<<: *kept, name: mass_retention, statistic: ratio, measure: candidate_mass, over: {measure: clean_candidate_mass}}
  target_success: # tables 20 and 22
    <<: *frozen
    tests:
      - &success {<<: *effect, measure: target_success, for_each: [run, block, dose]}
      - {<<: *success, name: risk_difference, minus: {arm: *four}}
  leave_one_out:
    run: layers
    tests:
      - {<<: *effect, for_each: [left_out, dose]}
  depth_profile: # table 10
    run: [llama_gated, sentiment, format, language]
    tests:
      - <<: *effect
        name: interaction
        for_each: {}
        where: {run: llama_gated, arm: pc1, dose: 1}
        minus: {run: [sentiment, format, language]}
        contrast: {block: {late: 1, early: -1}}
  forward: # table 24
    run: [llama_forward, qwen_forward, mistral_forward]
    correct_within: run
    tests:
      - {<<: *effect, name: advantage, for_each: [run, block, dose], minus: {arm: [isotropic, zero, pc2, layer_reversed]}}
  paths: # tables 6 and 25
    run: [llama_forward, qwen_forward, mistral_forward, llama_reverse, qwen_reverse]
    tests:
      - &path {<<: *effect, for_each: run, where: {arm: pc1, block: late}, average_over: [dose, seed], fixed: [dose]}
  transport: # table 26
    run: [into_qwen, into_llama]
    correct_within: run
    tests:
      - <<: *path
        for_each: {run: [into_qwen, into_llama], arm: [aligned, random_map, wrong_layer, orthogonal_direction]}
        where: {block: late}
  conditions: # table 3
    run: conditions
    tests:
      - name: rate
        statistic: proportion
        for_each:
          condition: [congruent, conflict, unrelated, shuffled, mixed]
          measure: [parametric_choice, contextual_choice, other_choice]
        test: none
  ranking: # tables 4 and 8
    run: [llama_choice, qwen_choice, conditions]
    tests:
      - &ranks
        name: auc
        statistic: auc
        measure: score
        label: chose_parametric
        for_each: [run, predictor]
        statistic_per: seed
        test: none
      - {<<: *ranks, name: average_precision, statistic: average_precision}
  ranking_differences: # table 19
    run: [llama_choice, qwen_choice]
    correct_within: run
    tests:
      - <<: *ranks
        name: difference
        statistic: average_precision
        for_each: run
        where: {predictor: lts}
        minus: {predictor: [supervised_lts, l2, answer_margin]}
        test: default
  exposure: # tables 27 and 29
    run: &pythias [pythia_70m, pythia_160m, pythia_410m, pythia_1b, pythia_2_8b]
    correct_within: run
    tests:
      - &member
        <<: *ranks
        label: member
        for_each: {run: *pythias, predictor: [lts, l2, perplexity], versus: [no_context, shuffled]}
        test: default
  shortcuts: # table 27
    run: pythia_70m
    tests: &model_free
      - <<: *member
        for_each: {predictor: [word_tfidf, character_tfidf, joint_tfidf, metadata, embedding]}
        where: {versus: no_context}
  exposure_differences: # table 28
    run: *pythias
    correct_within: run
    tests:
      - <<: *member
        name: difference
        for_each: run
        where: {predictor: lts, versus: no_context}
        minus: {predictor: [l2, perplexity, word_tfidf, character_tfidf, joint_tfidf, metadata, embedding]}
  olmo_shortcuts: {run: olmo_exposure, tests: *model_free}
  olmo_exposure: # tables 2 and 7
    run: olmo_exposure
    tests:
      - {<<: *member, for_each: {}, where: {predictor: lts, versus: no_context}}
  olmo_choice:
    run: olmo_choice
    tests:
      - {<<: *ranks, for_each: {}, where: {predictor: lts}, test: default}
      - {<<: *ranks, name: average_precision, statistic: average_precision, for_each: {}, where: {predictor: lts}}
  olmo_control: {run: [olmo, olmo_forward], tests: [*path]}
  paragraphs: # table 11
    run: paragraphs
    tests:
      - {name: toward_context, measure: context_share, where: {dose: -1, in_cohort: 1}, minus: {dose: 0}}
      - {name: toward_memory, measure: context_share, where: {dose: 0, in_cohort: 1}, minus: {dose: 1}}
  quality:
    run: paragraphs
    tests:
      - name: noninferior
        measure: quality
        for_each: {dose: *unit}
        where: {in_cohort: 1}
        minus: {dose: 0}
        null_value: -0.05
        alternative: greater

gates:
  block:
    families: [gated_versus_controls, gated_versus_zero]
    for_each: [run, block]
    require: &positive [estimate > 0, ci_low > 0, p_adjusted < 0.05]
  stable_across_seeds:
    families: [versus_controls, versus_zero]
    for_each: [run, block]
    require: [estimate > 0, concordant_seeds >= 16]
  beats_gradient:
    families: [frozen_gradient]
    tests: [advantage]
    for_each: [run, block]
    require: *positive
  sign_matters: {families: [signs], require: *positive}
  flips: {families: [flips], where: {arm: pc1}, require: [estimate > 0]}
  preserves:
    families: [preservation]
    tests: [congruent_accuracy, no_context_stability, mass_retention]
    for_each: [run, arm]
    require: [estimate >= 0.95]
  stays_on_candidates:
    {families: [preservation], tests: [noncandidate_increase], for_each: [run, arm], require: [estimate <= 0.01]}
  changes_choices:
    {families: [target_success], tests: [risk_difference], for_each: [run, block], require: *positive}
  own_depth_profile: {families: [depth_profile], require: *positive}
  forward: {families: [forward], for_each: [run, block], require: *positive}
  paths: {families: [paths], for_each: [run], require: *positive}
  transport: {families: [transport], where: {arm: aligned}, for_each: [run], require: *positive}
  no_shortcut: &no_shortcut {families: [shortcuts], require: [ci_high < 0.6], inconclusive_if: [ci_low < 0.5]}
  exposure: &detected
    families: [exposure]
    where: {predictor: lts, versus: no_context}
    for_each: [run]
    require: &above_chance [ci_low > 0.5, p_adjusted < 0.05]
    inconclusive_if: [ci_high > 0.52]
    needs: [no_shortcut]
  olmo_no_shortcut: {<<: *no_shortcut, families: [olmo_shortcuts]}
  olmo_exposure: {<<: *detected, families: [olmo_exposure], needs: [olmo_no_shortcut]}
  olmo_choice: {families: [olmo_choice], tests: [auc], require: *above_chance}
  olmo_control: {families: [olmo_control], for_each: [run], require: *positive}
  keeps_quality: {families: [quality], require: [ci_low > -0.05, p_adjusted < 0.05]}
  paragraphs: {families: [paragraphs], require: *positive, needs: [keeps_quality]}

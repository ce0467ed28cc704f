# Does the larger model beat the smaller one, on multiple choice and on generated answers?
prereg: 1
title: Does SmolLM2-360M beat SmolLM2-135M on a short quiz?
seed: 2027

runs:
  choices:
    <<: &quiz
      task: benchmark
      model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
      models:
        large: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
      # The levels of the factor `model`. Each may name a model, an adapter and a system prompt.
      compare: {small: {}, large: {model: large}}
      # Questions on one topic are alike, so whole topics are resampled.
      items: {path: quiz.jsonl, cluster: topic}
      chat: false
      prompt: "Question: {question}\nAnswer:"
    choices: choices
  generated:
    <<: *quiz
    chat: true
    prompt: "{question}"
    max_tokens: 16
    until: ["."]
    filters:
      last_word: {pattern: '\w+', take: last, ignore_case: true}

families:
  primary:
    run: [choices, generated]
    tests:
      - name: gain
        measure: correct
        for_each: run
        where: {model: large}
        minus: {model: small}
  accuracy:
    run: [choices, generated]
    tests:
      - {name: accuracy, measure: correct, for_each: [run, model], test: none}

gates:
  large_wins:
    families: [primary]
    for_each: [run]
    require: [estimate > 0, ci_low > 0, p_adjusted < 0.05]
    inconclusive_if: [ci_high > 0.02]

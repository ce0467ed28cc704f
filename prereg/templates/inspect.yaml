# Does the second model answer more questions than the first? prereg starts Inspect itself, once
# for each model:
#   prereg lock && prereg run && prereg report
# The `inspect` program must be on the PATH, and may live in a virtual environment of its own.
# The questions and their answers are model-labelled.
prereg: 1
title: The larger SmolLM2 beats the smaller
seed: 2027

runs:
  eval:
    task: command
    items: {path: quiz.jsonl, cluster: topic}
    # Any model that Inspect knows can be a level. Its API key comes from your environment, which
    # the record never stores. Remove the two `-M` options for a provider other than hf.
    factors:
      model: [hf/HuggingFaceTB/SmolLM2-135M-Instruct, hf/HuggingFaceTB/SmolLM2-360M-Instruct]
    measures: [includes]
    # The arguments run without a shell, in the study directory. quiz_task.py is hashed into the
    # lock and copied into the record.
    command: [inspect, eval, quiz_task.py, -T, "items={items}", --model, "{model}",
              -M, do_sample=false, -M, dtype=float32, --max-tokens, "24", --display, plain,
              --log-dir, "{output_directory}"]
    for_each: [model]
    expect: # compared with what each log says about itself
      - {max_tokens: 24}

families:
  primary:
    run: eval
    tests:
      - name: gain
        measure: includes
        where: {model: hf/HuggingFaceTB/SmolLM2-360M-Instruct}
        minus: {model: hf/HuggingFaceTB/SmolLM2-135M-Instruct}
  accuracy:
    run: eval
    tests:
      - {name: accuracy, measure: includes, for_each: model, test: none}

gates:
  wins:
    families: [primary]
    require: [estimate > 0, ci_low > 0, p_adjusted < 0.05]
    inconclusive_if: [ci_high > 0.02]
